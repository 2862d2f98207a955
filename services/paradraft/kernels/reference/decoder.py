"""Decoder layers with a paged KV cache, in plain torch."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from paradraft.kernels.backend import Spans, describe_state
from paradraft.kernels.layers import Batch, Paging
from paradraft.kernels.passes import Pass, PassDecoder, in_blocks_of, places_of
from paradraft.kernels.reference.operations import attend, recur
from paradraft.kernels.uploads import upload


class TorchDecoder(PassDecoder):
    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        assert isinstance(spans, Sequence)
        for span in spans if self._num_states else ():
            describe_state(span, self._num_states)
        pagings = {}
        for slides in self._kinds:
            own = in_blocks_of(spans, slides)
            positions, slots = (upload(part, self._backend.device) for part in places_of(own))
            pagings[slides] = Paging(slots, partial(attend, own))
        batch = Batch(positions, self._rotate_to(positions), pagings, partial(recur, spans))
        return run(batch, *inputs)
