"""Measures a saved drafter the way it is served: the engine verifies its drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from paradraft.generation import Request
from paradraft.sampling import Sampling
from paradraft.speculation.interface import Context, Draft, Drafter, DrafterSpec, DraftRequest
from paradraft.training.answering import run_to_completion
from paradraft.training.questions import Prompt
from paradraft.verifier.native.engine import Engine


class Round(NamedTuple):
    confidences: Sequence[float]
    num_accepted: int


class Rollouts(NamedTuple):
    acceptance_by_position: list[float]  # the share of rounds that accept each
    rounds_by_prompt: list[list[Round]]


class _RoundLog:
    """A drafter's rounds. The length of a sequence's next context tells how its last one went."""

    is_available, num_misses = True, 0

    def __init__(self, drafter: Drafter) -> None:
        self.rounds: dict[int, list[Round]] = {}
        self._drafter = drafter
        self._awaited: dict[int, Draft] = {}

    @property
    def spec(self) -> DrafterSpec | None:
        return self._drafter.spec

    def extend(self, contexts: Sequence[Context]) -> None:
        self._drafter.extend(contexts)

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        drafts = self._drafter.draft(requests)
        for ((sequence_id, _, _, tokens), *_), draft in zip(requests, drafts, strict=True):
            if last := self._awaited.get(sequence_id):
                judged = Round(last.confidences, num_accepted=len(tokens) - 1)
                self.rounds.setdefault(sequence_id, []).append(judged)
            self._awaited[sequence_id] = draft
        return drafts

    def release(self, sequence_id: int) -> None:
        self._drafter.release(sequence_id)


def roll_out(
    engine: Engine,
    drafter: Drafter,
    prompts: Sequence[Prompt],
    max_tokens: int,
    temperature: float = 0,
) -> Rollouts:
    """Decodes the prompts with whole blocks and no lookup. `engine` must be new."""
    assert drafter.spec is not None
    block_size, log = drafter.spec.block_size, _RoundLog(drafter)
    engine.speculate(log, use_lookup=False, fixed_length=block_size)
    for number, prompt in enumerate(prompts):
        sampling = Sampling(temperature=temperature, seed=number)
        engine.add(number, Request(prompt=prompt, max_tokens=max_tokens, sampling=sampling))
    run_to_completion(engine, f"Evaluating at temperature {temperature}")
    stats = engine.stats
    shares = [count / max(stats.drafts, 1) for count in stats.accepted_by_position[:block_size]]
    return Rollouts(shares, list(log.rounds.values()))
