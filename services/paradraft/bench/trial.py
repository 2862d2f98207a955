"""A short trial of one server, for choosing a drafter. Only one needs to fit in memory."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm import tqdm

from paradraft.bench.endpoint import Contender
from paradraft.text.prompt_files import Chat

MIN_PROMPTS = 3
PLAIN_TOKENS = 24  # they all take the same time, so a few tell it


class Trial(NamedTuple):
    num_prompts: int
    tokens_per_second: float
    plain_tokens_per_second: float

    @property
    def speed_up(self) -> float:
        return self.tokens_per_second / self.plain_tokens_per_second


def run_trial(
    server: Contender, prompts: Sequence[Chat], settings: dict[str, Any], seconds: float
) -> Trial:
    """On as many of the prompts as fit that time. Plain decoding is timed after each."""
    server, settings = server.sharing_prefixes(), settings | {"return_token_ids": True}
    plain = replace(server, speculation=False)
    server.warm_up(settings)
    runs, plain_seconds, began = [], 0.0, time.monotonic()
    for number, chat in enumerate(tqdm(prompts, desc=server.name, leave=False, disable=None)):
        if number >= MIN_PROMPTS and time.monotonic() - began > seconds:
            break
        runs.append(run := server.stream(chat, {**settings, "seed": number}))
        short = {"seed": number, "max_tokens": min(PLAIN_TOKENS, settings["max_tokens"])}
        sample = plain.stream(chat, settings | short)
        per_token = (sample.total_seconds - sample.first_token_seconds) / max(
            1, sample.num_tokens - 1
        )
        plain_seconds += run.first_token_seconds + per_token * (run.num_tokens - 1)
    num_tokens = sum(run.num_tokens for run in runs)
    return Trial(
        len(runs), num_tokens / sum(run.total_seconds for run in runs), num_tokens / plain_seconds
    )
