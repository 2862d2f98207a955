"""Serves and times drafters one after another, for `tune` and `train`."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import Any, NamedTuple

from paradraft.bench.report import align
from paradraft.bench.trial import Trial, run_trial
from paradraft.cli.servers import Server
from paradraft.core.errors import UserError
from paradraft.core.settings.services import ReplicaSettings
from paradraft.text.prompt_files import Chat

log = logging.getLogger(__name__)

CLEAR_GAIN = 1.05  # trials differ by as much


class Tried(NamedTuple):
    source: str
    trial: Trial
    num_bytes: int


def try_drafters(
    sources: Iterable[str],
    replica: ReplicaSettings,
    prompts: Sequence[Chat],
    fields: dict[str, Any],
    seconds: float,
) -> list[Tried]:
    """The first must work, and the others get the prompts that it had time for."""
    tried: list[Tried] = []
    for source in dict.fromkeys(sources):
        log.info("Timing the drafter %s.", source)
        try:
            with ExitStack() as children:
                server = Server(source, source, replica, children)
                trial = run_trial(server.contender, prompts, fields, seconds)
                tried.append(Tried(source, trial, server.count_bytes()))
        except UserError as error:
            if not tried:
                raise
            print(f"{source} is left out: {error}")
        prompts, seconds = prompts[: tried[0].trial.num_prompts], math.inf
    return tried


def format_trials(tried: Sequence[Tried]) -> str:
    """Each speed is its speed-up times the mean plain speed, since a machine's pace drifts."""
    plain = fmean(one.trial.plain_tokens_per_second for one in tried)
    rows = [
        [
            source,
            f"{plain * trial.speed_up:.1f}",
            f"{trial.speed_up:.2f}x",
            f"{size / 2**30:.1f} GiB",
        ]
        for source, trial, size in tried
    ]
    headings = ["Drafter", "Tokens/s", "Speed-up", "Host memory"]
    table = align([headings, ["none", f"{plain:.1f}", "1.00x", ""], *rows])
    return f"One user, on {tried[0].trial.num_prompts} prompts:\n{table}"
