"""Replays a model's answers to a small model, for what a tree of drafts would gain over a chain.

A tree takes the likeliest paths, one token at a time. Both get the same number of rows, and a
tree's further passes and attention are taken to be free, so its gain is an upper bound.
"""

import argparse
import heapq
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from torch import Tensor

from paradraft import LLM, SamplingParams
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.drafter.language_model.confidence import SHARPNESS_OF_A_SIBLING
from paradraft.kernels.backend import Span, blocks_for
from paradraft.kernels.hardware import open_backend
from paradraft.models import open_model
from paradraft.text.prompt_files import read_prompts
from paradraft.verifier.native.loading import load_engine

MAX_DRAFTS, MAX_BRANCHES = 7, 4
Tokens = tuple[int, ...]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", metavar="MODEL")
parser.add_argument("drafter", metavar="SMALL_MODEL")
parser.add_argument("--prompts", type=Path, nargs="+", required=True, metavar="FILE")
parser.add_argument("--max-prompts", type=int, default=4, metavar="N", help="from each file")
parser.add_argument("--max-tokens", type=int, default=96, metavar="N")
parser.add_argument("--answers", type=Path, required=True, metavar="FILE", help="made if missing")
args = parser.parse_args()


def record_answers() -> None:
    chats = [
        chat.messages for path in args.prompts for chat in read_prompts(path, args.max_prompts)
    ]
    with LLM(args.model, drafter="none") as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=args.max_tokens))
    args.answers.write_text(
        json.dumps([[r.prompt_token_ids, r.outputs[0].token_ids] for r in results])
    )


def grow(text: list[int], num_branches: int) -> list[Tokens]:
    """The paths of a draft after `text`, in the order in which they get rows."""
    frontier, paths = [(-1.0, tuple[int, ...]())], list[Tokens]()
    while True:
        cost, path = heapq.heappop(frontier)
        if len(paths := [*paths, path]) > MAX_DRAFTS:
            return paths[1:]
        for chance, token in rank_next(len(text), (text[-1], *path))[:num_branches]:
            heapq.heappush(frontier, (cost * chance, (*path, token)))


@cache
def rank_next(length: int, rows: Tokens) -> list[tuple[float, int]]:
    logits = model.logits(run(rows, length - 1)[-1:])[0]
    chances, tokens = (SHARPNESS_OF_A_SIBLING * logits).softmax(0).topk(MAX_BRANCHES)
    return list(zip(chances.tolist(), tokens.tolist(), strict=True))


def run(tokens: Sequence[int], start: int) -> Tensor:
    span = Span(range(blocks_for(start + len(tokens))), start, start, len(tokens))
    return model.forward(tokens, [span])[0]


if not args.answers.exists():
    record_answers()
backend = open_backend(Hardware())
model = load_engine(open_model(args.drafter), EngineSettings(), backend, "q8_0").model
ways = [(size, branches) for size in range(1, MAX_DRAFTS + 1) for branches in (1, MAX_BRANCHES)]
num_steps, num_tokens = dict.fromkeys(ways, 0), 0
for prompt, answer in json.loads(args.answers.read_text()):
    rank_next.cache_clear()
    num_known, num_tokens = dict.fromkeys(ways, 1), num_tokens + len(answer) - 1
    with backend.working():
        run(prompt, 0)
        for at in range(1, len(answer)):
            text, truth = prompt + answer[:at], tuple(answer[at:])
            rank_next(len(text), (text[-1],))  # which also stores that token's keys and values
            for size, branches in (way for way in ways if num_known[way] == at):
                paths = grow(text, branches)[:size]
                num_known[size, branches] += 1 + sum(path == truth[: len(path)] for path in paths)
                num_steps[size, branches] += 1
print(f"Tokens a step, over {num_tokens} tokens")
for size in range(1, MAX_DRAFTS + 1):
    chain, tree = (num_tokens / num_steps[size, branches] for branches in (1, MAX_BRANCHES))
    print(f"{size + 1} rows: chain {chain:.2f}, tree {tree:.2f}, {tree / chain - 1:+.1%}")
