"""All of an engine's speculation, whichever engine it is: drafts, swaps and recording."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.generation import Transport
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.policy import FixedLength, LengthPolicy, Step
from paradraft.speculation.interface import NO_DRAFT, Draft, Drafter, DraftInput
from paradraft.speculation.recording import Ended, Recorder
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.speculation.remote.manager import BetweenSteps, DrafterManager
from paradraft.speculation.sources.model import ModelDrafts
from paradraft.speculation.speculator import SpeculationStatus, Speculator


class Driver:
    def __init__(self, vocab_size: int, make_controller: Callable[[], LengthPolicy]) -> None:
        self.speculator: Speculator | None = None
        self.manager: DrafterManager | None = None
        self.recorder: Recorder | None = None
        self._vocab_size, self._make_controller = vocab_size, make_controller
        self._drafter_layers: tuple[int, ...] = ()

    def install(
        self,
        drafter: Drafter | None,
        use_lookup: bool,
        *,
        fixed_length: int | None = None,
        is_probabilistic: bool = False,
    ) -> None:
        """The first call without a fixed length times steps, so it comes before any request."""
        policy = FixedLength(fixed_length) if fixed_length else self._make_controller()
        rounds = None
        if drafter:
            rounds = ModelDrafts(drafter, self._vocab_size, is_probabilistic=is_probabilistic)
        else:
            self._drafter_layers = ()
        has_source = rounds or use_lookup
        self.speculator = Speculator(policy, rounds, use_lookup=use_lookup) if has_source else None

    def connect(
        self,
        address: str,
        *,
        model: str,
        fingerprint: tuple[str, str],
        layers: Collection[int],
        device: torch.device,
        lookup: bool,
        timeout_ms: int,
        transport: Transport,
        fixed_length: int | None,
        is_probabilistic: bool = False,
    ) -> None:
        """To a drafter's worker, which may be swapped. Without an address, only a later one."""
        dial = partial(
            RemoteDrafter,
            model=model,
            fingerprint=fingerprint,
            layers=layers,
            round_seconds=timeout_ms / 1000,
            transport=transport,
            device=device,
        )
        install = partial(
            self.install, fixed_length=fixed_length, is_probabilistic=is_probabilistic
        )
        self.manager = DrafterManager(dial, install, address, lookup=lookup)

    def switch(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        if not self.manager:
            raise UserError("A drafter in the verifier's process cannot be swapped.")
        self.manager.switch(choice, between_steps)

    def status(self) -> SpeculationStatus:
        """Any thread may ask."""
        status = current.status() if (current := self.speculator) else SpeculationStatus()
        return self.manager.complete(status) if self.manager else status

    def begin_step(self) -> tuple[int, ...]:
        """The layers that the drafter reads. An absent one's stay, so that it can catch up."""
        if self.speculator and (layers := self.speculator.begin_step()) is not None:
            self._drafter_layers = layers
        return self._drafter_layers

    def wants_states(self, *, has_prompts: bool, may_draft: bool) -> bool:
        """Of a step. A prompt's are always kept, since later requests may share it."""
        may_be_read = may_draft and self.speculator and self.speculator.wants_states
        return bool(has_prompts or may_be_read or self.recorder)

    def observe(self, step: Step) -> None:
        if self.speculator:
            self.speculator.policy.observe_step(step)

    def draft(
        self, inputs: Sequence[DraftInput], lengths: Sequence[int], *, num_prompts: int
    ) -> list[Draft]:
        """`lengths` are those of all sequences that decode, whether or not they speculate."""
        if not (self.speculator and inputs):
            return [NO_DRAFT] * len(inputs)
        # A token that is not drafted now will be decoded beside those prompts' answers, for less.
        num_sequences, context = len(lengths) + num_prompts, sum(lengths) / len(lengths)
        load = Load(num_sequences, len(inputs), context, has_prompts=num_prompts > 0)
        return self.speculator.propose(inputs, load)

    def end(self, sequence_id: int, describe: Callable[[], Ended] | None) -> None:
        """A sequence is recorded or remembered only if it can be described."""
        ended = describe() if describe and (self.recorder or self.speculator) else None
        if self.recorder and ended:
            self.recorder.record(ended)
        if self.speculator:
            if ended:
                self.speculator.remember(ended)
            self.speculator.release(sequence_id)

    def close(self) -> None:
        if self.manager:
            self.manager.close()
