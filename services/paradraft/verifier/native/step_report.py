"""Where the time of a step went, and what the length controller is told about it."""

import time
from statistics import fmean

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
    decoding = [pair for pair in zip(chunks, outputs, strict=True) if pair[0].is_decoding]
    if not decoding:
        return None

    def tally(*, from_model: bool) -> Tally:
        own = [
            output for chunk, output in decoding if (chunk.draft.source == "model") == from_model
        ]
        return Tally(
            num_verified=sum(output.num_draft_tokens for output in own),
            num_accepted=sum(len(output.tokens[1:]) for output in own),
        )

    # Rules and logprobs cost the same for each token, whether or not it was drafted.
    has_extras = any(chunk.sequence.processor or output.logprobs for chunk, output in decoding)
    seconds = clock.until_verified if has_extras else clock.elapsed
    load = Load(len(decoding), len(decoding), fmean(chunk.end for chunk, _ in decoding))
    has_prompts = len(decoding) < len(chunks)
    tallies = tally(from_model=True), tally(from_model=False)
    return Step(load, *tallies, None if has_prompts else seconds)
