"""`paradraft run-batch`."""

import json
import subprocess

import pytest

from paradraft.core.errors import UserError
from paradraft.runtime.batch.requests import BatchRequest
from paradraft.runtime.batch.results import open_results
from support.processes import CHAT, PARADRAFT, TEXT, ask, run_here, wait_until


def run(model, given, *flags, name="in.jsonl"):
    """The rows of the output. `given` is a folder, and the input's text or rows."""
    folder, content = given
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    (folder / name).write_text(text)
    run_here("run-batch", model, "-i", folder / name, "-o", folder / "out.jsonl", *flags)
    return [*map(json.loads, (folder / "out.jsonl").read_text().splitlines())]


def request(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def texts(rows):
    return [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows]


def test_openais_batch_gets_the_servers_replies(smollm, server, tmp_path):
    shared = {"seed": 3, "temperature": 0.5, "return_metrics": True, "max_tokens": 40}
    given = [
        request("b", messages=ask("What is 12 + 30? Explain."), n=2, **shared),
        request("a", TEXT, prompt="One, two,", logprobs=1, **shared),
    ]
    rows = run(smollm, (tmp_path, given), "--num-speculative-tokens=4", "--temperature=2")
    assert [(row["custom_id"], row["error"], row["response"]["status_code"]) for row in rows] == [
        ("b", None, 200),
        ("a", None, 200),
    ]
    for asked, row in zip(given, rows, strict=True):
        reply = row["response"]["body"]
        assert reply["choices"] == server.post(asked["url"], **asked["body"])["choices"]
        assert reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 0


def test_a_bad_row_gets_an_error_row_in_its_place(tiny_model, tmp_path):
    good = json.dumps(request("good", messages=ask("a")))
    bad = {
        '{"custom_id": "cut", "body": {': "not JSON",
        "plain words": "not JSON",
        '{\n  "prompt": "a",,\n"text": "b"\n}': "not JSON",
        json.dumps(request("url", "/v1/embeddings", input="a")): "must POST to",
        json.dumps(request("streams", messages=ask("a"), stream=True)): "does not stream",
        json.dumps(request("hot", messages=ask("a"), temperature=9)): "'temperature'",
        json.dumps(request("long", messages=ask("a" * 600))): "context length",
        json.dumps(request("other", model="gpt-4o", messages=ask("a"))): "does not exist",
        json.dumps(
            request("late", messages=ask("a"), structured_outputs={"regex": "("})
        ): "cannot be used",
        '{"custom_id": "empty"}': "no prompt",
    }
    rows = run(tiny_model, (tmp_path, "".join(f"{one}\n{good}\n" for one in bad)), "--max-tokens=3")
    assert [row["custom_id"] for row in rows[1::2]] == ["good"] * len(bad)
    assert all(row["response"] and not row["error"] for row in rows[1::2])
    for row, named in zip(rows[::2], bad.values(), strict=True):
        assert (row["response"], named.lower() in row["error"]["message"].lower()) == (
            None,
            True,
        ), row
    assert [row["custom_id"] for row in rows[6::2]] == [
        "url",
        "streams",
        "hot",
        "long",
        "other",
        "late",
        "empty",
    ]


def test_prompt_files_keep_their_ids_and_give_the_same_answers(tiny_model, tmp_path):
    found = {}
    for name, content in {
        "a.txt": "one\n\ntwo\n",
        "a.csv": "My prompts\nID;Prompt\n007;one\n;;\nx;two\n",
        "b.csv": "Custom Id,Prompt\na,one\nb,two\n",
        "a.json": json.dumps(
            [{"id": 0, "messages": ask("one")}, {"id": 1, "prompt": "two"}], indent=1
        ),
    }.items():
        (folder := tmp_path / name).mkdir()
        rows = run(tiny_model, (folder, content), "--temperature=0", "--max-tokens=9", name=name)
        found[tuple(row["custom_id"] for row in rows)] = tuple(texts(rows))
    assert [*found] == [("row-1", "row-2"), ("007", "x"), ("a", "b"), (0, 1)]
    assert len(set(found.values())) == 1


def test_a_tables_bad_row_and_a_chats_own_fields(tiny_model, tmp_path):
    rows = run(tiny_model, (tmp_path, "id,prompt\n1,a,b\n2,\n3,c"), "--max-tokens=2", name="a.csv")
    assert [bool(row["error"]) for row in rows] == [True, True, False]
    (tmp_path / "out.jsonl").unlink()
    (row,) = run(
        tiny_model,
        (tmp_path, [{"messages": ask("a"), "n": 3, "max_tokens": 2, "ignore_eos": True}]),
        "--max-tokens=9",
    )
    assert row["response"]["body"]["usage"]["completion_tokens"] == 6


def test_a_killed_run_resumes(tiny_model, tmp_path):
    given, out = [{"prompt": f"{n}"} for n in range(400)], tmp_path / "out.jsonl"
    flags = ["--temperature=0", "--max-tokens=12", "--threads=1"]
    expected = texts(run(tiny_model, (tmp_path, given), *flags))
    out.unlink()
    command = [*PARADRAFT, "run-batch", tiny_model, "-i", tmp_path / "in.jsonl", "-o", out, *flags]
    with subprocess.Popen([*command, "--max-num-seqs=1"], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 2, seconds=120)
        process.kill()
    torn = out.read_bytes()[:-30]
    out.write_bytes(torn)
    assert torn.count(b"\n") < 399
    rows = run(tiny_model, (tmp_path, given), *flags)
    assert (texts(rows), len({row["id"] for row in rows})) == (expected, 400)
    assert out.read_bytes().startswith(torn[: torn.rindex(b"\n")])


def test_no_other_file_is_written_over(tiny_model, tmp_path):
    given, out = [{"prompt": "a"}, {"prompt": "b"}], tmp_path / "out.jsonl"
    run(tiny_model, (tmp_path, given), "--max-tokens=2")
    done = out.read_bytes()
    for held, rows, flag in [
        (done, given, "--max-tokens=3"),
        (done, given, "--max-tokens=2 --quantization=q4_0"),
        (done, given[::-1], "--max-tokens=2"),
        (done, given[:1], "--max-tokens=2"),
        (b"my notes", given, "--max-tokens=2"),
    ]:
        out.write_bytes(held)
        with pytest.raises(UserError, match="not a result of this input"):
            run(tiny_model, (tmp_path, rows), *flag.split())
        assert out.read_bytes() == held


def test_it_fails_when_every_row_does(tiny_model, tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        run(tiny_model, (tmp_path, [request("a", model="gpt-4o", messages=ask("a"))]))
    assert "does not exist" in capsys.readouterr().err


def test_rows_that_wait_for_a_slow_one_outlive_a_kill(tmp_path):
    requests = [BatchRequest(f"id-{n}", n, n, CHAT, b"") for n in range(4)]
    with open_results(out := tmp_path / "out.jsonl", requests) as killed:
        for index in (3, 1):
            killed.add(index, {"n": index})
    with open_results(out, requests) as resumed:
        assert [*filter(resumed.lacks, range(4))] == [0, 2]
        for index in (2, 0):
            resumed.add(index, {"n": index})
    rows = map(json.loads, out.read_text().splitlines())
    assert [row["response"]["body"]["n"] for row in rows] == [0, 1, 2, 3]
    assert [*tmp_path.iterdir()] == [out]
