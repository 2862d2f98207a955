"""Joins short prompts into long ones that share no text, to measure prefill and long contexts.

Each ends by asking for an answer to its last part, and has about --tokens tokens in all.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.models import open_model
from paradraft.text.prompt_files import Chat, read_prompts
from paradraft.text.served_model import ServedModel


def ask_last(parts: list[str]) -> Chat:
    *earlier, last = parts
    text = "\n\n".join(["Earlier questions:", *earlier, "Now answer this one, step by step.", last])
    return Chat([{"role": "user", "content": text}])


def join(prompts: list[Chat], model: ServedModel, num_tokens: int) -> Iterator[Chat]:
    parts = []
    for chat in prompts:
        parts.append(chat.messages[-1]["content"])
        if len(model.encode_chat(joined := ask_last(parts))) >= num_tokens:
            yield joined
            parts = []


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", type=Path)
parser.add_argument("--tokens", type=int, required=True)
parser.add_argument("--count", type=int, default=8, help="at most")
parser.add_argument("--model", default=DEFAULT_MODEL)
args = parser.parse_args()
model = ServedModel(open_model(args.model))
joined = [*islice(join(read_prompts(args.prompts, None), model, args.tokens), args.count)]
if not joined:
    sys.exit(f"{args.prompts} has fewer than {args.tokens} tokens in all.")
for chat in joined:
    print(json.dumps(chat.fields))
