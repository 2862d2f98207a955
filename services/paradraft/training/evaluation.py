"""Measures a saved drafter the way it is served: the engine verifies its drafts."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tqdm import tqdm

from paradraft.core.generation import Output, Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.backend import Backend
from paradraft.models.source import ModelSource
from paradraft.speculation.interface import Draft, DraftRequest
from paradraft.training.data.questions import Prompt
from paradraft.verifier.interface import Engine


class Round(NamedTuple):
    confidences: Sequence[float]
    num_accepted: int


class Rollouts(NamedTuple):
    acceptance_by_position: list[float]  # the share of rounds that accept each
    rounds_by_prompt: list[list[Round]]


class LoggedDrafter(LocalDrafter):
    """The length of a sequence's next context tells how its last round went."""

    def __init__(self, source: str, model: ModelSource, backend: Backend) -> None:
        super().__init__(source, model, backend)
        self.rounds: dict[int, list[Round]] = {}
        self.sequence_ids = itertools.count()
        self._awaited: dict[int, Draft] = {}

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        drafts = super().draft(requests)
        for ((sequence_id, _, _, tokens, *_), *_), draft in zip(requests, drafts, strict=True):
            if last := self._awaited.get(sequence_id):
                judged = Round(last.confidences, num_accepted=len(tokens) - 1)
                self.rounds.setdefault(sequence_id, []).append(judged)
            self._awaited[sequence_id] = draft
        return drafts


def roll_out(
    engine: Engine,
    drafter: LoggedDrafter,
    prompts: Sequence[Prompt],
    max_tokens: int,
    temperature: float = 0,
) -> Rollouts:
    """`engine` must be verifying whole blocks of that drafter, without lookup."""
    before, drafter.rounds = engine.status().stats, {}
    drafts_before, accepted_before = before.drafts, list(before.accepted_by_position)
    for number, prompt in enumerate(prompts):
        sampling = Sampling(temperature=temperature, seed=number)
        request = Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling)
        engine.add(next(drafter.sequence_ids), request)
    run_to_completion(engine, f"Evaluating at temperature {temperature}")
    stats = engine.status().stats
    accepted = map(
        int.__sub__, stats.accepted_by_position[: drafter.spec.block_size], accepted_before
    )
    shares = [count / max(stats.drafts - drafts_before, 1) for count in accepted]
    return Rollouts(shares, list(drafter.rounds.values()))


def run_to_completion(engine: Engine, description: str | None) -> dict[int, list[int]]:
    """Each sequence's new tokens. A description gets a progress bar."""
    generated, total, num_tokens = defaultdict[int, list[int]](list), engine.num_unfinished, 0
    is_quiet = not (description and total)
    with tqdm(desc=description, total=total, unit="prompt", smoothing=0, disable=is_quiet) as bar:
        while engine.num_unfinished:
            outputs: list[Output] = []
            engine.step(outputs.extend)
            for output in outputs:
                if output.error:
                    raise output.error
                generated[output.sequence_id] += output.tokens
                num_tokens += len(output.tokens)
            bar.set_postfix(tokens=num_tokens, refresh=False)
            bar.update(total - engine.num_unfinished - bar.n)
    return generated
