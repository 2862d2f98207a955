"""Prompts that bring material to work on: earlier turns, long documents, JSON and text to edit."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics as reference_pages
from typing import Any

Turns = list[str]  # the user's and the assistant's by turns, ending with the user's

NUM_DOCUMENTS = 90
DOCUMENT_CHARACTERS = range(2000, 5000)
FUNCTION_CHARACTERS = range(150, 500)
TYPO_SHARE = 0.1


def material_prompts(source: dict[str, Any], passages: list[str]) -> list[Turns]:
    rng = random.Random(0)
    functions = [
        one
        for one in library_functions()
        if ast.get_docstring(one) and len(ast.unparse(one)) in FUNCTION_CHARACTERS
    ]

    def ask(requests: str, material: str) -> Turns:
        return [rng.choice(source[requests]).replace("{}", material)]

    prompts = [ask("code_edits", ast.unparse(one)) for one in rng.sample(functions, 180)]
    prompts += [ask("text_edits", with_typos(rng.choice(passages), rng)) for _ in range(90)]
    prompts += [ask("json_edits", json_records(source["fields"], rng)) for _ in range(180)]
    for _ in range(60):
        prompts.append(ask("json_requests", ", ".join(rng.sample([*source["fields"]], 4))))
    prompts += [ask("document_requests", one) for one in documents(passages, rng)]
    for _ in range(200):
        exchanges = rng.sample(source["exchanges"], rng.choice([1, 1, 2, 3]))
        prompts.append([*chain(*exchanges), rng.choice(source["follow_ups"])])
    for function in rng.sample(functions, 80):
        request = f"Write a Python function for this: {ast.get_docstring(function)}"
        answer = f"```python\n{ast.unparse(function)}\n```"
        prompts.append([request, answer, rng.choice(source["code_follow_ups"])])
    rng.shuffle(prompts)
    return prompts


def library_functions() -> Iterator[ast.FunctionDef]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            nodes = ast.parse(path.read_bytes()).body
            yield from (node for node in nodes if isinstance(node, ast.FunctionDef))


def with_typos(text: str, rng: random.Random) -> str:
    return " ".join(
        word[0] + word[2:] if len(word) > 4 and rng.random() < TYPO_SHARE else word
        for word in text.split(" ")
    )


def json_records(fields: dict[str, list[Any]], rng: random.Random) -> str:
    keys = rng.sample([*fields], rng.randint(2, 5))
    records = [{key: rng.choice(fields[key]) for key in keys} for _ in range(rng.randint(2, 4))]
    return json.dumps(records, indent=rng.choice([None, 2]))


def documents(passages: list[str], rng: random.Random) -> Iterator[str]:
    """Pages of Python's language reference, and digests of the passages."""
    pages = sorted({page for page in reference_pages.values() if len(page) > 2000})
    for _ in range(NUM_DOCUMENTS // 2):
        for text in (rng.choice(pages), "\n\n".join(rng.sample(passages, len(passages)))):
            yield text[: rng.choice(DOCUMENT_CHARACTERS)].rpartition("\n\n")[0]
