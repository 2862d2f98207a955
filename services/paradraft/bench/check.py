"""Shows that a server's speculation and load leave its tokens and their logprobs alone."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

from paradraft.bench.endpoint import Contender, check_status, explaining_failure
from paradraft.core.sampling import Sampling
from paradraft.text.prompt_files import Chat

NUM_ALTERNATIVES = 5

Reply = TypeVar("Reply")
Message = dict[str, Any]


class Case(NamedTuple):
    label: str
    chat: Chat
    sampling: Sampling
    max_tokens: int


class Position(NamedTuple):
    token: int
    text: str
    logprobs: dict[int, float]  # of the token and of the likeliest ones


class Answer(NamedTuple):
    num_prompt_tokens: int
    positions: list[Position]
    message: Message | None = None


class Difference(NamedTuple):
    """Where two answers first part. Up to there they had the same text before them."""

    label: str
    position: int  # in the completion
    plain: str
    speculative: str
    margin: float | None  # by which plain decoding's token won, in logits. None for equal tokens
    drift: float  # the most that a logprob had moved by then


class Findings(NamedTuple):
    num_tokens: int
    num_accepted: int
    differences: list[Difference]
    changed_without_logprobs: list[str]  # the cases' labels


def check(server: Contender, cases: Sequence[Case], max_concurrency: int) -> Findings:
    """Plain decoding of each case alone, against speculation while the load rises and falls."""
    plain = [
        _ask(server, case, speculation=False)
        for case in tqdm(cases, "Plain", leave=False, disable=None)
    ]
    before = server.read_counters()
    ask = partial(_ask, server, speculation=True)
    speculative = _under_load(ask, cases, max_concurrency, "Speculating")
    accepted = server.read_counters().since(before).accepted_by_position
    differences = list(filter(None, map(find_difference, cases, plain, speculative)))
    changed = []
    if server.is_bit_exact:  # only a request without logprobs takes the screened head
        ask_briefly = partial(_ask_without_logprobs, server)
        messages = _under_load(ask_briefly, cases, max_concurrency, "Without logprobs")
        compared = zip(cases, plain, messages, strict=True)
        changed = [case.label for case, answer, message in compared if answer.message != message]
    num_tokens = sum(len(one.positions) for one in plain)
    return Findings(num_tokens, accepted.total(), differences, changed)


def find_difference(case: Case, plain: Answer, speculative: Answer) -> Difference | None:
    drift, first_moved = 0.0, None
    for index, (ours, theirs) in enumerate(
        zip(plain.positions, speculative.positions, strict=False)
    ):
        shared = ours.logprobs.keys() & theirs.logprobs.keys()
        drift = max([drift, *(abs(ours.logprobs[t] - theirs.logprobs[t]) for t in shared)])
        if ours.token != theirs.token:
            margin = _margin(case.sampling, plain.num_prompt_tokens + index, ours, theirs)
            return Difference(case.label, index, ours.text, theirs.text, margin, drift)
        if ours != theirs and first_moved is None:
            first_moved = index
    lengths = len(plain.positions), len(speculative.positions)
    if lengths[0] != lengths[1]:
        texts = ["".join(p.text for p in a.positions[min(lengths) :]) for a in (plain, speculative)]
        return Difference(case.label, min(lengths), texts[0], texts[1], float("inf"), drift)
    if first_moved is None:
        return None
    text = plain.positions[first_moved].text
    return Difference(case.label, first_moved, text, text, None, drift)


def _margin(sampling: Sampling, position: int, ours: Position, theirs: Position) -> float:
    logprobs = theirs.logprobs | ours.logprobs
    margin = logprobs[ours.token] - logprobs[theirs.token]
    if not sampling.is_greedy:
        import torch  # slow, and seldom needed

        from paradraft.kernels.reference.sampling import gumbel_noise

        draw = sampling.draw_at(position)
        noise = gumbel_noise(torch.tensor([ours.token, theirs.token]), draw).tolist()
        margin += sampling.temperature * (noise[0] - noise[1])
    return abs(margin)


def _under_load(
    ask: Callable[[Case], Reply], cases: Sequence[Case], max_concurrency: int, description: str
) -> list[Reply]:
    replies: list[Reply] = []
    with (
        ThreadPoolExecutor(max_concurrency) as users,
        tqdm(desc=description, total=len(cases), leave=False, disable=None) as bar,
    ):
        for wave in _waves(cases, max_concurrency):
            replies += users.map(ask, wave)
            bar.update(len(wave))
    return replies


def _waves(cases: Sequence[Case], max_concurrency: int) -> Iterator[Sequence[Case]]:
    """Single requests come between the crowds, since under load few drafts are verified."""
    crowds = [
        min(2**power, max_concurrency) for power in range(1, max_concurrency.bit_length() + 1)
    ]
    sizes, start = cycle([size for crowd in dict.fromkeys(crowds) for size in (1, 1, crowd)]), 0
    while start < len(cases):
        yield (wave := cases[start : start + next(sizes)])
        start += len(wave)


def _ask(server: Contender, case: Case, *, speculation: bool) -> Answer:
    with explaining_failure(f"{server.client.base_url} ({case.label})"):
        reply = _post(
            server,
            case,
            speculation=speculation,
            logprobs=True,
            top_logprobs=NUM_ALTERNATIVES,
            return_tokens_as_token_ids=True,
            # The reference is computed from cold. The others may share cached prefixes.
            cache_salt="" if speculation else secrets.token_hex(8),
        )
        choice = reply["choices"][0]
        positions = [
            Position(
                _id_of(entry["token"]),
                bytes(entry["bytes"]).decode(errors="replace"),
                {_id_of(one["token"]): one["logprob"] for one in [*entry["top_logprobs"], entry]},
            )
            for entry in choice["logprobs"]["content"]
        ]
        return Answer(reply["usage"]["prompt_tokens"], positions, _message_of(choice))


def _ask_without_logprobs(server: Contender, case: Case) -> Message:
    with explaining_failure(f"{server.client.base_url} ({case.label})"):
        return _message_of(_post(server, case, speculation=True)["choices"][0])


def _message_of(choice: Any) -> Message:
    """Without its calls' ids, which are random."""
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    return {**choice["message"], "tool_calls": calls}


def _post(server: Contender, case: Case, **fields: Any) -> Any:
    body = {
        "model": server.model,
        **case.chat.fields,
        "max_tokens": case.max_tokens,
        "temperature": case.sampling.temperature,
        "seed": case.sampling.seed,
        "repetition_penalty": 1,  # a model's own default would hide the margins
    }
    return check_status(server.client.post("v1/chat/completions", json=body | fields)).json()


def _id_of(name: str) -> int:
    return int(name.removeprefix("token_id:"))
