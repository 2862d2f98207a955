"""How a call's hidden states reach the drafter: in the call, in shared memory or over a link."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.rpc import drafter_pb2
from paradraft.rpc.shared_memory import SharedMemory
from paradraft.rpc.tensor_link import TRANSFER_SECONDS, TensorLink, identify, why_no_link
from paradraft.rpc.tensors import decode_tensor
from paradraft.speculation.sources.context_sync import MAX_DIRECT_BYTES
from paradraft.speculation.states import STATE_DTYPE


class StaleEpochError(UserError):
    pass


class Inbox:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._link: TensorLink | None = None
        self._memory: SharedMemory | None = None

    def begin_epoch(
        self, request: drafter_pb2.HandshakeRequest, reply: drafter_pb2.HandshakeResponse, peer: str
    ) -> None:
        """Keeps or offers a link, and says so in the reply."""
        self._memory, link = None, self._link
        reply.device = identify(self._device)
        if link and (link.port, link.num_transfers) == (request.link_port, request.link_transfers):
            reply.keeps_link = True
            return
        self.close()
        if request.link_device and reply.tap_layers:
            reply.why_no_link = why_no_link(request.link_device, reply.device)
            if not reply.why_no_link:
                self._link = TensorLink.from_sender(peer, self._device)
                reply.link_port = self._link.port

    def open_memory(self, handle: drafter_pb2.SharedMemory) -> None:
        try:
            self._memory = SharedMemory.open(handle, self._device)
        except (OSError, RuntimeError) as error:
            raise UserError(str(error).partition("\n")[0]) from error

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    @contextmanager
    def taking(
        self, pieces: Sequence[bytes], shape: tuple[int, int, int], *, is_backlog: bool
    ) -> Iterator[Tensor]:
        """A GPU may get them after work on them is queued. Their loss then shows at the end."""
        if any(pieces) or not (self._memory or self._link):
            yield decode_tensor(b"".join(pieces), STATE_DTYPE, *shape)
            return
        if not 0 < math.prod(shape) * STATE_DTYPE.itemsize <= MAX_DIRECT_BYTES:
            raise UserError(f"A call's states take 1 to {MAX_DIRECT_BYTES} bytes.")
        if self._memory:
            self._memory.order_after_writes()
            yield self._memory.view(shape, STATE_DTYPE, at_end=is_backlog)
        elif self._link:
            states = torch.empty(shape, dtype=STATE_DTYPE, device=self._device)
            try:
                arrival = self._link.receive(states)
                yield states
                arrival.result(TRANSFER_SECONDS)
            except OSError as error:
                self.close()
                raise StaleEpochError(f"The states did not come: {error}") from error
