"""Writes the bundled drafter's extra training prompts: code.jsonl, chat.jsonl and material.jsonl.

Most prompts combine the model-written requests, topics and tasks in prompts/. The rest are
made from the running Python's standard library and language reference.

It also writes NAME.jsonl and NAME-unseen.jsonl, which share no topic, for each domain in domains/.
Those are for domain_change.py, and the bundled drafter has seen neither.
"""

import argparse
import ast
import json
import random
import tomllib
from collections.abc import Iterator
from itertools import cycle, zip_longest
from pathlib import Path
from typing import Any

from material_prompts import library_functions, material_prompts

SOURCES = Path(__file__).with_name("prompts")
CHAT_PROMPTS = 5500
LIBRARY_STUBS = 600
STUBS_PER_TASK = 3
CODE_PROMPTS = 2400
SYSTEM_SHARE = 0.04
UNSEEN_TOPICS = 15


def load(pattern: str) -> list[dict[str, Any]]:
    return [tomllib.loads(path.read_text()) for path in sorted(SOURCES.glob(pattern))]


def topic_prompts(pattern: str, count: int, rng: random.Random) -> list[str]:
    """Uses all topics about equally often: new topics vary the answers more than new requests."""
    by_topic = [
        # Not str.format: a request may hold other braces.
        [request.replace("{}", topic) for request in group["requests"]]
        for groups in load(pattern)
        for group in groups.values()
        for topic in group["topics"]
    ]
    rng.shuffle(by_topic)
    for prompts in by_topic:
        rng.shuffle(prompts)
    in_turns = (prompt for turn in zip_longest(*by_topic) for prompt in turn if prompt)
    return list(dict.fromkeys(in_turns))[:count]


def library_stubs() -> Iterator[str]:
    for function in library_functions():
        if 40 < len(ast.get_docstring(function) or "") < 600:
            function.body, function.decorator_list = function.body[:1], []
            yield ast.unparse(function)


def task_stub(task: list[str], rng: random.Random) -> str:
    signature, docstring, *example = task
    name = signature.partition("(")[0]
    if rng.random() < 0.4:  # untyped
        parameters = signature.partition("(")[2].partition(")")[0].split(", ")
        names = [parameter.partition(":")[0] for parameter in parameters if ":" in parameter]
        signature = f"{name}({', '.join(names)})"
    if example and rng.random() < 0.85:
        layout = rng.choice([">>> {}({})\n    {}", "Example:\n    {}({}) == {}", "{}({}) -> {}"])
        docstring += f"\n\n    {layout.format(name, *example)}\n    "
    return f'def {signature}:\n    """{docstring}"""'


def code_prompts(requests: list[str], rng: random.Random) -> list[str]:
    # Doctests say best what a function does; after those, short stubs cost the fewest tokens.
    stubs = sorted(set(library_stubs()), key=lambda stub: (">>>" not in stub, len(stub), stub))
    prompts = [rng.choice(requests).replace("{}", stub) for stub in stubs[:LIBRARY_STUBS]]
    prompts += [
        request.replace("{}", task_stub(task, rng))
        for source in load("functions_*.toml")
        for task in source["tasks"]
        for request in rng.sample(requests, STUBS_PER_TASK)
    ]
    return prompts + topic_prompts("code_*.toml", CODE_PROMPTS - len(prompts), rng)


def write_domain(source: Path, folder: Path) -> None:
    domain = tomllib.loads(source.read_text())
    seen, unseen = domain["topics"][:-UNSEEN_TOPICS], domain["topics"][-UNSEEN_TOPICS:]
    for name, topics in {source.stem: seen, f"{source.stem}-unseen": unseen}.items():
        texts = [request.replace("{}", topic) for topic in topics for request in domain["requests"]]
        random.Random(0).shuffle(texts)
        rows = (json.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts)
        (folder / f"{name}.jsonl").write_text("\n".join(rows) + "\n")


def write_material(path: Path) -> None:
    [source], [passages] = load("material.toml"), load("chat_passages.toml")
    with path.open("w") as file:
        for turns in material_prompts(source, passages["prose"]["topics"]):
            by_role = zip(cycle(["user", "assistant"]), turns)
            messages = [{"role": role, "content": text} for role, text in by_role]
            file.write(json.dumps({"messages": messages}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for source in SOURCES.with_name("domains").glob("*.toml"):
        write_domain(source, folder)
    write_material(folder / "material.jsonl")
    rng = random.Random(0)
    [framing] = load("framing.toml")
    chat = topic_prompts("chat_*.toml", CHAT_PROMPTS, rng)
    code = code_prompts(framing["stub_requests"], rng)
    for name, prompts in {"chat": chat, "code": code}.items():
        rng.shuffle(prompts)
        with (folder / f"{name}.jsonl").open("w") as file:
            for text in prompts:
                messages = [{"role": "user", "content": text}]
                if name == "chat" and rng.random() < SYSTEM_SHARE:
                    system = rng.choice(framing["system_messages"])
                    messages.insert(0, {"role": "system", "content": system})
                file.write(json.dumps({"messages": messages}) + "\n")


if __name__ == "__main__":
    main()
