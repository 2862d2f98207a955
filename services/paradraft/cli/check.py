"""`paradraft check`."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from paradraft.cli.command import Command
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.core.settings import values
from paradraft.core.settings.base import setting
from paradraft.core.settings.prompts import PromptFiles
from paradraft.core.settings.services import DEFAULT_URL, ApiKeys
from paradraft.text.prompt_files import read_numbered_prompts

if TYPE_CHECKING:
    from paradraft.bench.check import Difference

DEFAULT_TEMPERATURE = 0.8
DEFAULT_MAX_MARGIN = 0.25  # two steps of bf16, for a logit between 16 and 32


@dataclass(frozen=True, kw_only=True)
class CheckSettings(PromptFiles, ApiKeys):
    url: str = setting(DEFAULT_URL, "of the server", metavar="URL")
    max_tokens: int = setting(64, "in an answer", values.integer(2))
    temperature: float | None = setting(
        None,
        f"of the seeded run beside each greedy one (default: {DEFAULT_TEMPERATURE})",
        values.positive_number,
        "T",
    )
    concurrency: int = setting(8, "the load rises and falls between 1 and this", values.concurrency)
    max_margin: float | None = setting(
        None,
        f"of a near-tie, where a server is not bit-exact (default: {DEFAULT_MAX_MARGIN})",
        values.positive_number,
        "LOGITS",
    )


def _check(settings: CheckSettings) -> None:
    from paradraft.bench.check import Case, check
    from paradraft.bench.endpoint import find_contenders

    cases = [
        Case(f"{path}, line {line}, {name}", chat, Sampling(t, seed=line), settings.max_tokens)
        for path in settings.prompts
        for line, chat in read_numbered_prompts(path, settings.prompt_column)[
            : settings.max_prompts
        ]
        for name, t in [
            ("greedy", 0),
            (f"seed {line}", settings.temperature or DEFAULT_TEMPERATURE),
        ]
    ]
    server = find_contenders(settings.url, None, next(iter(settings.api_key), None))[0]
    if server.speculation is None:
        raise UserError(f"{settings.url} is not a Paradraft server.")
    if server.engine == "vllm":  # a margin includes the noise, and vLLM's is its own
        if settings.temperature:
            raise UserError("On the vLLM engine only greedy requests are checked.")
        cases = [case for case in cases if case.sampling.is_greedy]
    if server.is_bit_exact and settings.max_margin:
        raise UserError("--max-margin is for servers that are not bit-exact, and this one is.")
    tolerance = None if server.is_bit_exact else settings.max_margin or DEFAULT_MAX_MARGIN

    num_tokens, num_accepted, differences, changed = check(server, cases, settings.concurrency)
    faults = [one for one in differences if not _is_rounding(one, tolerance)]
    for one in differences:
        if one.margin is not None or one in faults:
            print("FAULT" if one in faults else "Near-tie", _describe(one), sep=": ")
    for label in changed:
        print(f"FAULT: {label}: the text changes when no logprobs are asked for.")
    num_texts = sum(one.margin is not None for one in differences)
    print(f"{len(cases)} requests, {num_tokens} tokens, {num_accepted} draft tokens accepted.")
    print(f"{num_texts} differ from plain decoding in their tokens, {len(differences)} in any bit.")
    if faults:
        sys.exit(f"Failed: rounding cannot explain {len(faults)} of them.")
    if changed:
        sys.exit(f"Failed: {len(changed)} of them have another text without logprobs.")
    if not num_accepted:
        sys.exit("Not shown: no draft was accepted, so speculation was not put to the test.")
    if differences:
        drift = max(one.drift for one in differences)
        print(f"Passed: this server is not bit-exact, but no logprob moved by over {drift:.2g}.")
    else:
        print("Passed: every token and logprob is the same, bit for bit.")


def _is_rounding(difference: "Difference", tolerance: float | None) -> bool:
    return tolerance is not None and max(difference.margin or 0, difference.drift) <= tolerance


def _describe(difference: "Difference") -> str:
    label, position, plain, speculative, margin, drift = difference
    change = "has other logprobs"
    if margin is not None:
        change = f"became {speculative!r}, at a logit margin of {margin:.2g}"
    return f"{label}: token {position}, {plain!r}, {change}. Logprobs moved by up to {drift:.2g}."


CHECK = Command(
    "show that a server's speculation does not change its text",
    CheckSettings,
    _check,
    ["--prompts prompts.txt"],
)
