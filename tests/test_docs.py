"""The manual: its commands parse, what it names exists, and its examples run."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from paradraft.cli.main import COMMANDS
from paradraft.core.errors import UserError
from paradraft.core.settings.base import flag
from paradraft.runtime.batch.requests import read_requests
from support.processes import num_accepted, parse

ROOT = Path(__file__).parents[1]
DOCS, PACKAGE = ROOT / "docs", ROOT / "services/paradraft"
TUTORIAL = DOCS / "tutorial.md"
CHART = ROOT / "deploy/helm/paradraft"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), *sorted(ROOT.glob("deploy/**/*.md"))]
PAGES = [*MANUAL, PACKAGE / "drafter/bundled/README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SOURCE_FOLDERS = ("benchmarks", "deploy", "docs", "loadtest", "protos", "services", "tests")


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def prose(page):
    return BLOCK.sub("", page.read_text())


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def commands(lines):
    """The arguments of each `paradraft ...`, also after variables or `-m`."""
    found = (re.search(r"(?:^(?:\w+=\S+ )*| -m )paradraft (.+?)&?$", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def links(page):
    targets = re.findall(r"\]\(([^)]+)\)", prose(page))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def yaml_examples():
    """By the file name in their first line."""
    found = [text for page in PAGES for text in blocks(page, "yaml")]
    named = {text.splitlines()[0].removeprefix("# "): text for text in found}
    assert len(named) == len(found)
    return named


def test_every_command_and_config_file_parses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in yaml_examples().items():
        Path(name).write_text(text)
    found = [command for page in PAGES for command in commands(shell_lines(page))]
    assert len(found) > 20
    for command in found:
        try:
            parse(*command)
        except UserError as error:
            pytest.fail(f"paradraft {shlex.join(command)}: {error}")
    configs = {one[one.index("--config") + 1] for one in found if "--config" in one}
    assert configs == yaml_examples().keys() - {"values.yaml"} != set()


def test_commands_in_sentences_parse_but_for_what_they_leave_out():
    found = [command for page in PAGES for command in commands(spans(page))]
    assert len(found) > 5
    for command in found:
        if command not in (["COMMAND", "--help"], ["learn"]):
            try:
                parse(*(word for word in command if word not in ("--help", "...")))
            except UserError as error:
                if "is required" not in str(error):
                    pytest.fail(f"paradraft {shlex.join(command)}: {error}")


def test_every_flag_in_a_sentence_exists():
    names = {name for command in COMMANDS.values() for name in command.settings.declared()}
    known = {flag(prefix + name) for name in names for prefix in ("", "no_")}
    of_other_programs = {"--build-arg", "--llama-flags", "--profile"}
    of_other_programs |= {"--speculative-config", "--worker-cls"}
    named = {m[0] for page in PAGES for s in spans(page) if (m := re.match(r"--[\w-]+", s))}
    assert named
    assert named - known - of_other_programs <= {"--config", "--help", "--some-flag"}


def test_the_chart_takes_the_example_values():
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    for name, changes in yaml.safe_load(yaml_examples()["values.yaml"]).items():
        values[name] |= changes
    jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))


def test_the_example_batch_row_is_read(tmp_path):
    (row,) = blocks(DOCS / "reference/prompt-files.md", "json")
    (batch := tmp_path / "batch.jsonl").write_text(row)
    (request,) = read_requests(parse("run-batch", "-i", batch, "-o", tmp_path / "out"))
    assert json.loads(request.body) == json.loads(row)["body"]


def test_every_make_target_exists():
    texts = [text for page in PAGES for text in shell_lines(page) + spans(page)]
    named = {match[1] for text in texts if (match := re.match(r"make ([\w-]+)", text))}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert {"serve", "test"} <= named <= {*targets}


def test_every_link_leads_somewhere_and_every_page_and_image_is_linked():
    reached = set()
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), f"{page}: {link}"
            assert not anchor or anchor in anchors(target), f"{page}: {link}"
            reached.add(target)
    assert {path.resolve() for path in DOCS.rglob("*.*")} <= reached


def test_every_path_in_the_repository_exists():
    packages = [path.parent.name for path in PACKAGE.glob("*/__init__.py")]
    path = re.compile(rf"(?<![\w/.-])(?:{'|'.join([*SOURCE_FOLDERS, *packages])})/[\w./-]*")
    texts = [text for page in PAGES for text in shell_lines(page) + spans(page)]
    named = {found for text in texts for found in path.findall(text)}
    assert named
    assert not {one for one in named if not (ROOT / one).exists() and not (PACKAGE / one).exists()}


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "docker-compose.yml", ROOT / "Dockerfile", ROOT / "Makefile"]
    for folder in SOURCE_FOLDERS:
        files += (ROOT / folder).rglob("*.py")
    files += ROOT.glob("deploy/**/*.y*ml")
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not {page for page in named if not (ROOT / page).exists()}


def run_script(script, folder):
    define = f'paradraft() {{ {shlex.quote(sys.executable)} -m paradraft "$@"; }}\n'
    done = subprocess.run(
        ["sh", "-ec", define + script],
        cwd=folder,
        env=os.environ | {"no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done


def text_of(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_tutorials_request_gives_the_same_text_both_ways(server, tmp_path):
    serve, request, _, _ = blocks(TUTORIAL, "sh")
    assert serve == "make serve\n"  # which `server` stands for
    request = request.replace("127.0.0.1:8000", server.process.address)
    without = request.replace("true}", 'true, "speculation": false}')
    fast, plain = (json.loads(run_script(one, tmp_path).stdout) for one in (request, without))
    assert text_of(fast) == text_of(plain) != ""
    assert num_accepted(fast) >= num_accepted(plain) == 0  # a busy machine may not draft


def test_the_tutorials_chat_and_batch_give_the_same_answer(smollm, tmp_path):
    _, _, chat, batch = blocks(TUTORIAL, "sh")
    answered = run_script(chat, tmp_path)
    assert "Paris" in answered.stdout
    assert "from drafts" in answered.stderr
    run_script(batch, tmp_path)
    rows = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    france, italy = (text_of(row["response"]["body"]) for row in rows)
    assert france == answered.stdout.removesuffix("\n")
    assert "Rome" in italy


PRINTED = {
    TUTORIAL: r"Paris",
    DOCS / "guides/offline.md": r"four.*Wednesday.*Paris.*\nChoice: Paris\n$",
}


@pytest.mark.parametrize("page", PRINTED, ids=lambda page: page.stem)
def test_the_python_examples_run(page, smollm, capsys):
    assert {one for one in PAGES if blocks(one, "python")} == PRINTED.keys()
    exec("".join(blocks(page, "python")), {})
    assert re.search(PRINTED[page], capsys.readouterr().out, re.S)
