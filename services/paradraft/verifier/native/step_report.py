"""Where the time of a step went, and what the length controller is told about it."""

import time

from paradraft.core.generation import Output
from paradraft.kernels.backend import Backend, KernelSeconds
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.policy import Step, Tally
from paradraft.speculation.sources.model import RoundCost
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.stats import EngineStats


class StepClock:
    """It starts when it is made. It records nothing unless the backend times its kernels."""

    def __init__(self, backend: Backend) -> None:
        self._began = time.perf_counter()
        self._backend = backend
        self._kernels_before = backend.seconds()
        self._stages: dict[str, float] = {}
        self.until_verified = 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def end_pass(self) -> None:
        """Before any round, since a drafter in this process shares the kernels."""
        self.until_verified = self.elapsed
        if (before := self._kernels_before) and (after := self._backend.seconds()):
            spent = map(float.__sub__, after, before)
            self._stages = dict(zip(KernelSeconds._fields, spent, strict=True))

    def record(self, stats: EngineStats, round_cost: RoundCost) -> None:
        if self._stages:
            stages = self._stages | round_cost._asdict()
            stats.count_step(stages | {"python": self.elapsed - sum(stages.values())})


def describe_step(chunks: list[Chunk], outputs: list[Output], clock: StepClock) -> Step | None:
    """None when no sequence decoded. A grammar's drafts need no round, and count as lookup's."""
    verified, accepted = [0, 0], [0, 0]  # of the model's drafts, and of the others
    num_decoding, context, has_extras = 0, 0, False
    for chunk, output in zip(chunks, outputs, strict=True):
        if chunk.is_decoding:
            num_decoding, context = num_decoding + 1, context + chunk.end
            verified[chunk.draft.source != "model"] += output.num_draft_tokens
            accepted[chunk.draft.source != "model"] += len(output.tokens[1:])
            has_extras |= bool(chunk.sequence.processor or output.logprobs)
    if not num_decoding:
        return None
    # Rules and logprobs cost the same for each token, whether or not it was drafted.
    seconds = clock.until_verified if has_extras else clock.elapsed
    load = Load(num_decoding, num_decoding, context / num_decoding, num_decoding < len(chunks))
    model, others = map(Tally, verified, accepted)
    return Step(load, model, others, None if load.has_prompts else seconds)
