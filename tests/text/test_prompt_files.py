"""Prompt files as people have them."""

import csv
import io
import json
import random

import pytest

from paradraft.core.errors import UserError
from paradraft.gateway.dialects.openai.bodies import ChatBody
from paradraft.text.prompt_files import Chat, read_numbered_prompts, read_prompts
from paradraft.text.served_model import ServedModel
from paradraft.training.data.questions import encode_chats
from support.jobs import plan
from support.models import source_of

TEXTS = ["Grüße, 🙂\u2028 you", 'Say "a;b|c"\n\nand\tstop', "[1, 2] is a list"]
SYSTEM = {"role": "system", "content": "Be brief"}


def texts_of(path, content, column=None):
    path.write_text(content)
    return [chat.messages[-1]["content"] for chat in read_prompts(path, column=column)]


def user(text):
    return {"role": "user", "content": text}


def lines(make_row):
    return "\n".join(json.dumps(make_row(text), ensure_ascii=False) for text in TEXTS)


def table(header, make_row, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        [header, [], *map(make_row, TEXTS)]
    )
    return text.getvalue()


FILES = {
    "messages.jsonl": lines(lambda text: {"id": 1, "messages": [user(text)]}),
    "answered.jsonl": lines(
        lambda text: {"Messages": [user(text), {"role": "Assistant", "content": "Hi"}]}
    ),
    "sharegpt.json": json.dumps(
        [
            {"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": ""}]}
            for t in TEXTS
        ],
        indent=2,
    ),
    "prompt.txt": lines(lambda text: {"prompt": text}).replace("\n", "\n\n  \n"),
    "turns": lines(lambda text: {"turns": [text, "And again?"]}),
    "question.jsonl": lines(lambda text: {"Question": text, "answer": "4"}),
    "alpaca.json": lines(lambda text: {"instruction": text, "input": "", "output": "4"}),
    "batch.jsonl": lines(lambda text: {"custom_id": "1", "body": {"messages": [user(text)]}}),
    "question.csv": table(["Question", "answer"], lambda text: [text, 4]),
    "long-names.txt": table(["id", "prompt", "expected model answer"], lambda text: [1, text, 4]),
    "strings.json": json.dumps(TEXTS),
    "one-column.csv": table(["prompt"], lambda text: [text]),
    "one-column-semicolons.CSV": table(["Prompt"], lambda text: [text], ";"),
    "semicolons.csv": "sep=;\n"
    + table(["id", " PROMPT ", ""], lambda text: [1, text, ""], ";")
    + ";;\n",
    "tabs.txt": table(["prompt", "note, short"], lambda text: [text, "x"], "\t"),
    "listed.csv": table(["id", "prompt"], lambda text: [1, json.dumps([user(text)]), ""]),
    "pipes.csv": table(["id", "messages"], lambda text: [1, json.dumps([user(text)])], "|"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts_however_it_was_saved(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
            assert read_prompts(tmp_path / name) == [Chat([user(text)]) for text in TEXTS]


def test_plain_text_is_a_prompt_a_line(tmp_path):
    (tmp_path / "p.txt").write_text('\ufeffOne, two\r\n\r\n  "Three" \r\n[4]\n')
    expected = [
        (n, Chat([user(text)])) for n, text in [(1, "One, two"), (3, '"Three"'), (4, "[4]")]
    ]
    assert read_numbered_prompts(tmp_path / "p.txt") == expected
    for first in ("List apps for mail, messages, and calls", "Summarise these, messages, please"):
        assert texts_of(tmp_path / "p.txt", f"{first}\nHi") == [first, "Hi"]


def test_a_system_prompt_and_earlier_turns_are_kept(tmp_path):
    turns = [{"from": who, "value": who} for who in ("human", "gpt", "user", "gpt")]
    (tmp_path / "p.json").write_text(
        json.dumps({"system": "Be brief", "conversations": turns}, indent=1)
    )
    assert [chat.messages for chat in read_prompts(tmp_path / "p.json")] == [
        [
            {"role": "system", "content": "Be brief"},
            user("human"),
            {"role": "assistant", "content": "gpt"},
            user("user"),
        ]
    ]


def test_a_chat_log_keeps_its_system_message_and_tools_and_is_rendered_as_served(
    tmp_path, tiny_model
):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "time", "arguments": '{"at": "Oslo"}'},
    }
    tools = [{"type": "function", "function": {"name": "time", "description": "Tells it"}}]
    messages = [
        user("When?"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Noon"},
    ]
    row = {"system": "Be brief", "tools": tools, "messages": [*messages, messages[1]]}
    (path := tmp_path / "log.jsonl").write_text(json.dumps(row))
    model = ServedModel(source_of(tiny_model))
    served = plan(model, ChatBody, messages=[SYSTEM, *messages], tools=tools).prompts[0].request
    [(prompt, _)] = encode_chats([path], None, source_of(tiny_model))
    assert prompt == tuple(served.prompt)
    text = model.tokenizer.codec.decode(served.prompt)
    assert all(part in text for part in ("Be brief", "Tells it", "Oslo", "Noon"))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "p.tsv",
            'id\tprompt\n1\t"Hello" means what?\n2\tA 5" nail',
            ['"Hello" means what?', 'A 5" nail'],
        ),
        ("p.csv", 'prompt\n"Hello" means what, then?', ['"Hello" means what, then?']),
        ("p.tsv", 'id\tprompt\n1\t"One\n\ntwo"\n2\tHi', ["One\n\ntwo", "Hi"]),
        ("p.csv", 'id,prompt\n1,"Add up\nAda,3\nBob,4"', ["Add up\nAda,3\nBob,4"]),
        ("p.csv", 'prompt\n"Read\n| a |\n|---|"', ["Read\n| a |\n|---|"]),
        ("p.csv", "Question\nid,prompt\n1,Hi", ["Hi"]),
        ("p.txt", "id, prompt\n1, Hi", ["Hi"]),
        ("p.txt", "Spell out these: a,question,b\nHi", ["Spell out these: a,question,b", "Hi"]),
        ("p.txt", "Hi\nQuestion\nWhy?", ["Hi", "Question", "Why?"]),
        ("p.md", "Ours\n| id | prompt |\n|:-:|-|\n| 1 | Hi |", ["Hi"]),
        ("p.csv", "prompt,tools\nHi,hammer", ["Hi"]),
        (
            "p.md",
            '# Ours\n\n| # | **Prompt** |\n|--:|:--|\n| 1 | "a" \\| b |\n| | |\n',
            ['"a" | b'],
        ),
        ("p.txt", "prompt | note\n--- | ---\nHi, you | x", ["Hi, you"]),
        ("p", '{"instruction": "Translate", "input": "Hei"}', ["Translate\n\nHei"]),
    ],
)
def test_a_row_is_read_as_it_was_typed(tmp_path, name, content, expected):
    assert texts_of(tmp_path / name, content) == expected


def test_tools_beside_a_text_are_kept_too(tmp_path):
    (path := tmp_path / "p").write_text(json.dumps({"prompt": "Hi", "tools": '[{"name": "f"}]'}))
    assert read_prompts(path)[0].tools == [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("name", "content"),
    [("p", '{"prompt": "No", "User Text": "Hi"}'), ("p.txt", "prompt;user text\nNo;Hi")],
)
def test_a_flag_names_any_other_column(tmp_path, name, content):
    assert texts_of(tmp_path / name, content, "User text") == ["Hi"]
    with pytest.raises(UserError, match="'other'"):
        texts_of(tmp_path / name, content, "other")


@pytest.mark.parametrize("seed", range(3))
def test_any_table_that_a_csv_writer_makes_reads_back(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        names = rng.sample(["Prompt", "id", "x,y;z"], 3) if rng.random() < 0.7 else ["Prompt"]
        rows = [
            {n: "a" + "".join(rng.choices('b ,;|\t"\n', k=6)) + "z" for n in names}
            for _ in range(3)
        ]
        with (tmp_path / "p.csv").open("w", newline="") as file:
            writer = csv.DictWriter(
                file, names, delimiter=rng.choice(",;\t|"), quoting=rng.choice([0, 1])
            )
            writer.writeheader()
            writer.writerows(rows)
        assert read_prompts(tmp_path / "p.csv") == [Chat([user(row["Prompt"])]) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("p", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', 3, "not JSON"),
        ("p", '{"prompt": "a"}\n{"text": "b"}', 2, "no prompt.*--prompt-column"),
        ("p", '{"prompt": "a"}\n{"prompt": "\\ud83d"}', 2, "surrogate"),
        ("p", '{"prompt": "a"}\n{"messages": [{"role": "user", "content": 1}]}', 2, "its text"),
        ("p", '{"messages": [{"role": "judge", "content": "x"}]}', 1, "'judge'"),
        ("p", '{"question": "a", "instruction": "b"}', 1, "--prompt-column"),
        ("p", json.dumps({"system": "a", "messages": [SYSTEM, user("b")]}), 1, "differ"),
        ("p", json.dumps({"messages": [user("b")], "tools": ["saw"]}), 1, "a tool lacks"),
        ("p.tsv", 'id\tprompt\n1\t"Unclosed\n2\tHi\n3\tCut it to 5"\n', 2, "one row or 3"),
        ("p.csv", 'prompt,tag\n"Unclosed,a\nHi,b\nCut 5",c\n', 2, "one row or 3"),
        ("p.tsv", 'prompt\n"Unclosed\nHi\n5"', 2, "one row or 3"),
        ("p.tsv", 'prompt\tnote\n"Unclosed\t\nHi\t\n5"\t', 2, "one row or 3"),
        ("p.tsv", 'id\tprompt\tnote\n1\t"Unclosed\t\n2\tHi\n3\t5"\tsay "hi"', 2, "one row or 3"),
        ("p.csv", 'id, prompt\n1, "Unclosed\n2, Hi\n3, 5"', 2, "one row or 3"),
        ("p.txt", "id, prompt\n1, Hello there, friend\n2, Hi", 1, "header or a prompt"),
        ("p.txt", "id; prompt; notes\n1; Hi", 1, "header or a prompt"),
        ("p.txt", "Our prompts\nid,prompt\n1,Hi\n", 2, "under a title"),
        (
            "p.txt",
            "Sort my mail, messages, and old calls\nRed, green, blue",
            1,
            "header or a prompt",
        ),
        ("p.txt", "id,prompt\n1,a\n2,b, and c\n", 3, "more cells"),
        ("p.md", "| id | text |\n|---|---|\n| 1 | Hi |", 1, "--prompt-column"),
        ("p.md", "| prompt |\n|---|\n| Hi |\n\nThat is all.", 5, "below the table"),
        ("p", '{"conversations": [{"from": "gpt", "value": "x"}]}', 1, "the assistant's"),
        ("p.json", '[\n {\n  "prompt": "a"\n },\n {\n  "prompt": 7\n }\n]', 5, "prompt is not"),
        ("p.json", '[\n"a",\n"b"', 3, "its end"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,\n', 4, "no prompt"),
        ("p.csv", "id,prompt\n1,a\n2,b, and c\n", 3, "more cells"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', 3, "quotes"),
        ("p.csv", "id,prompt,notes\n1,Hello, you,\n", 2, "more cells"),
        ("p", '{"prompt": ["a", "b"]}', 1, "several texts"),
        ("p", '{"turns": [" "]}', 1, "blank"),
        ("p.csv", "id,text\n1,a\n", 1, "header"),
        ("p.txt", b"one\ntwo\ncaf\xe9", 3, "UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, line, cause):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{tmp_path / name}, line {line}: .*{cause}"):
        read_prompts(tmp_path / name, limit=1)
