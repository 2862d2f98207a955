"""Writes the bundled drafter's extra training prompts: code.jsonl and chat.jsonl.

Code prompts are functions of the running Python's standard library, cut off after their docstring.
Chat prompts combine the model-written requests and topics in chat_prompts.toml.
"""

import argparse
import ast
import json
import random
import sysconfig
import tomllib
from collections.abc import Iterator
from pathlib import Path

MAX_PROMPTS = 900
CODE_REQUESTS = [
    "Finish the implementation.",
    "Write the body of the following Python function.",
    "Implement this function so that it does what its docstring says.",
    "Please complete the code below.",
    "Here is a signature and a docstring. Fill in the function.",
]


def function_stubs() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name in ("test", "site-packages"):
            continue
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and 40 < len(ast.get_docstring(node) or "") < 600:
                node.body, node.decorator_list = node.body[:1], []
                yield ast.unparse(node)


def code_prompts(rng: random.Random) -> list[str]:
    return [f"{rng.choice(CODE_REQUESTS)}\n```python\n{stub}\n```" for stub in function_stubs()]


def chat_prompts() -> list[str]:
    groups = tomllib.loads(Path(__file__).with_name("chat_prompts.toml").read_text())
    return [
        request.format(topic)
        for group in groups.values()
        for request in group["requests"]
        for topic in group["topics"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for name, prompts in {"code": code_prompts(rng), "chat": chat_prompts()}.items():
        rows = [{"messages": [{"role": "user", "content": text}]} for text in prompts]
        rng.shuffle(rows)
        lines = [json.dumps(row) + "\n" for row in rows[:MAX_PROMPTS]]
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
