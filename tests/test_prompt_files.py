"""Prompt files as people have them."""

import csv
import io
import json
import random

import pytest

from paradraft.errors import UserError
from paradraft.prompt_files import read_numbered_prompts, read_prompts

TEXTS = ["Grüße, 🙂\u2028 you", 'Say "a;b|c"\n\nand\tstop', "[1, 2] is a list"]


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
            assert read_prompts(tmp_path / name) == [[user(text)] for text in TEXTS]


def test_plain_text_is_a_prompt_a_line(tmp_path):
    (tmp_path / "p.txt").write_text('\ufeffOne, two\r\n\r\n  "Three" \r\n[4]\n')
    expected = [(1, [user("One, two")]), (3, [user('"Three"')]), (4, [user("[4]")])]
    assert read_numbered_prompts(tmp_path / "p.txt") == expected
    (tmp_path / "p.txt").write_text("List apps for mail, messages, and calls\nHi")
    assert len(read_prompts(tmp_path / "p.txt")) == 2


def test_a_system_prompt_and_earlier_turns_are_kept(tmp_path):
    turns = [{"from": who, "value": who} for who in ("human", "gpt", "user", "gpt")]
    (tmp_path / "p.json").write_text(
        json.dumps({"system": "Be brief", "conversations": turns}, indent=1)
    )
    assert read_prompts(tmp_path / "p.json") == [
        [
            {"role": "system", "content": "Be brief"},
            user("human"),
            {"role": "assistant", "content": "gpt"},
            user("user"),
        ]
    ]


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
        assert read_prompts(tmp_path / "p.csv") == [[user(row["Prompt"])] for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("p", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', 3, "not JSON"),
        ("p", '{"prompt": "a"}\n{"question": "b"}', 2, "no prompt"),
        ("p", '{"prompt": "a"}\n{"prompt": "\\ud83d"}', 2, "surrogate"),
        ("p", '{"prompt": "a"}\n{"messages": [{"role": "user", "content": 1}]}', 2, "its text"),
        ("p", '{"messages": [{"role": "tool", "content": "x"}]}', 1, "'tool'"),
        ("p", '{"conversations": [{"from": "gpt", "value": "x"}]}', 1, "the assistant's"),
        ("p.json", '[\n {\n  "prompt": "a"\n },\n {\n  "prompt": 7\n }\n]', 5, "prompt is not"),
        ("p.json", '[\n"a",\n"b"', 3, "its end"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,\n', 4, "no prompt"),
        ("p.csv", "id,prompt\n1,a\n2,b, and c\n", 3, "more cells"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', 3, "quotes"),
        ("p.csv", "id,prompt,notes\n1,Hello, you,\n", 2, "more cells"),
        ("p", '{"prompt": ["a", "b"]}', 1, "several texts"),
        ("p", '{"turns": [" "]}', 1, "blank"),
        ("p.csv", "id,question\n1,a\n", 1, "header"),
        ("p.txt", b"one\ntwo\ncaf\xe9", 3, "UTF-8"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, line, cause):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=f"{tmp_path / name}, line {line}: .*{cause}"):
        read_prompts(tmp_path / name, limit=1)
