"""Measures a saved drafter the way it is served: the engine verifies its drafts."""

from collections.abc import Sequence

from paradraft.generation import Request
from paradraft.speculation.interface import Drafter
from paradraft.speculation.speculator import Speculator
from paradraft.training.answering import run_to_completion
from paradraft.training.questions import Prompt
from paradraft.verifier.native.engine import Engine


def acceptance_by_position(
    engine: Engine, drafter: Drafter, prompts: Sequence[Prompt], max_tokens: int
) -> list[float]:
    """The share of greedy rounds that accept each position. `engine` must be new."""
    assert drafter.spec is not None
    block_size = drafter.spec.block_size
    engine.speculator = Speculator(drafter, use_lookup=False, fixed_length=block_size)
    for sequence_id, prompt in enumerate(prompts):
        engine.add(sequence_id, Request(prompt=prompt, max_tokens=max_tokens))
    run_to_completion(engine, "Evaluating")
    stats = engine.stats
    return [count / max(stats.drafts, 1) for count in stats.accepted_by_position[:block_size]]
