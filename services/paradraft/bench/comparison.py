"""Runs every contender on each prompt in turn, so that a machine's moods hit them all alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from tqdm import tqdm

from paradraft.bench.endpoint import Contender, Run
from paradraft.prompt_files import Messages


@dataclass(frozen=True)
class Result:
    name: str
    num_tokens: int
    tokens_per_second: float  # from sending the request to its last token
    speed_up: float  # over the first contender
    decode_tokens_per_second: float | None  # from the first token on
    median_first_token_ms: float
    accepted_length: float | None  # tokens a step, over all steps, with a draft or not
    acceptance_by_position: list[float]  # the share of drafts
    num_equal_texts: int  # to the first contender's
    num_prompts: int


def compare(
    contenders: Sequence[Contender],
    prompts: Sequence[Messages],
    settings: dict[str, Any],
    description: str,
) -> list[Result]:
    for contender in contenders:
        contender.warm_up(settings)
    runs: list[list[Run]] = [[] for _ in contenders]
    for number, messages in enumerate(tqdm(prompts, desc=description, leave=False, disable=None)):
        for turn in range(len(contenders)):
            index = (number + turn) % len(contenders)  # each takes its turn at going first
            runs[index].append(contenders[index].run(messages, {**settings, "seed": number}))
    return [summarize(c.name, own, runs[0]) for c, own in zip(contenders, runs, strict=True)]


def summarize(name: str, runs: Sequence[Run], baseline: Sequence[Run]) -> Result:
    num_tokens = sum(run.num_tokens for run in runs)
    num_decoded = num_tokens - len(runs)  # a request's first token comes from its prefill
    decode_seconds = sum(run.total_seconds - run.first_token_seconds for run in runs)
    num_drafts = sum(run.num_drafts for run in runs)
    accepted = sum((run.accepted_by_position for run in runs), Counter[int]())
    num_steps = num_decoded - accepted.total()
    return Result(
        name=name,
        num_tokens=num_tokens,
        tokens_per_second=_speed(runs),
        speed_up=_speed(runs) / _speed(baseline),
        decode_tokens_per_second=num_decoded / decode_seconds if num_decoded > 0 else None,
        median_first_token_ms=1000 * median(run.first_token_seconds for run in runs),
        # Other clients' drafts are in the server's counters too, and can make these meaningless.
        accepted_length=num_decoded / num_steps if num_drafts and num_steps > 0 else None,
        acceptance_by_position=[accepted[at] / num_drafts for at in sorted(accepted)],
        num_equal_texts=sum(a.text == b.text for a, b in zip(runs, baseline, strict=True)),
        num_prompts=len(runs),
    )


def _speed(runs: Sequence[Run]) -> float:
    return sum(run.num_tokens for run in runs) / sum(run.total_seconds for run in runs)
