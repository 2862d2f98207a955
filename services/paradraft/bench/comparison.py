"""Runs every contender on each prompt in turn, so that a machine's moods hit them all alike."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from tqdm import tqdm

from paradraft.bench.counters import GATEWAY
from paradraft.bench.endpoint import Contender, Run
from paradraft.bench.floor import MemoryFloor
from paradraft.bench.loops import is_looping
from paradraft.text.prompt_files import Chat

Turn = list[Run]  # of each contender, on one prompt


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
    num_prompts_without_loops: int  # in any contender's answer
    tokens_per_second_without_loops: float | None
    step_ms_by_stage: dict[str, float]
    gateway_ms: float | None  # of CPU time a step
    floor_ms: float | None  # to read the weights once


def take_turns(
    contenders: Sequence[Contender],
    prompts: Sequence[Chat],
    settings: dict[str, Any],
    floor: MemoryFloor,
    description: str,
) -> list[Turn]:
    contenders = [contender.sharing_prefixes() for contender in contenders]
    for contender in contenders:
        contender.warm_up(settings)
    turns = []
    for number, chat in enumerate(tqdm(prompts, desc=description, leave=False, disable=None)):
        runs = {}
        for place in range(len(contenders)):
            index = (number + place) % len(contenders)  # each takes its turn at going first
            run = contenders[index].run(chat, {**settings, "seed": number})
            if run.counters.num_timed_steps and contenders[index].is_local:
                run = run._replace(floor_seconds=floor.measure(run.counters.weight_bytes))
            runs[index] = run
        turns.append([runs[index] for index in sorted(runs)])
    return turns


def summarize(names: Sequence[str], turns: Sequence[Turn]) -> list[Result]:
    calm = [turn for turn in turns if not any(is_looping(run.text) for run in turn)]
    baseline = [turn[0] for turn in turns]
    return [
        _summarize_one(name, [turn[i] for turn in turns], [turn[i] for turn in calm], baseline)
        for i, name in enumerate(names)
    ]


def _summarize_one(name: str, runs: list[Run], calm: list[Run], baseline: list[Run]) -> Result:
    num_tokens = sum(run.num_tokens for run in runs)
    num_decoded = num_tokens - len(runs)  # a request's first token comes from its prefill
    decode_seconds = sum(run.total_seconds - run.first_token_seconds for run in runs)
    num_drafts = sum(run.counters.num_drafts for run in runs)
    accepted = sum((run.counters.accepted_by_position for run in runs), Counter[int]())
    num_steps = num_decoded - accepted.total()
    floors = [run.floor_seconds for run in runs if run.floor_seconds]
    step_ms = _mean_step(runs)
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
        num_prompts_without_loops=len(calm),
        tokens_per_second_without_loops=_speed(calm) if calm else None,
        gateway_ms=step_ms.pop(GATEWAY, None),
        step_ms_by_stage=step_ms,
        floor_ms=1000 * median(floors) if floors else None,
    )


def _speed(runs: Sequence[Run]) -> float:
    return sum(run.num_tokens for run in runs) / sum(run.total_seconds for run in runs)


def _mean_step(runs: Sequence[Run]) -> dict[str, float]:
    num_steps, means = (
        sum(run.counters.num_timed_steps for run in runs),
        defaultdict[str, float](float),
    )
    for run in runs if num_steps else ():
        for stage, seconds in run.counters.seconds_by_stage.items():
            means[stage] += 1000 * seconds / num_steps
    return dict(means)
