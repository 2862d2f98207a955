"""The way by which rounds and their states reach a drafter."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate, pairwise

import torch

from paradraft.core.generation import Transport
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.local_channel import OPENING_SECONDS, LocalChannel
from paradraft.rpc.security import call_metadata, is_loopback
from paradraft.rpc.shared_memory import SharedMemory
from paradraft.rpc.tensor_link import SET_UP_SECONDS, TensorLink, identify
from paradraft.rpc.tensors import encode_tensor
from paradraft.speculation.interface import Context
from paradraft.speculation.sources.context_sync import MAX_DIRECT_BYTES, MAX_ROUND_BYTES
from paradraft.speculation.states import STATE_DTYPE, StateRows, gather

log = logging.getLogger(__name__)


class DrafterTransport:
    """It is plain gRPC until a faster way is opened."""

    def __init__(
        self, stub: drafter_pb2_grpc.DrafterStub, wanted: Transport, host: str, device: torch.device
    ) -> None:
        self._stub, self._metadata = stub, call_metadata()
        self._wanted, self._host, self._device = wanted, host, device
        self.device_id = identify(device)
        self._is_inline = wanted == "grpc" or (wanted == "auto" and device.type == "cpu")
        self._shortcut: LocalChannel | None = None
        self._link: TensorLink | None = None
        self._transfer: Future[None] | None = None
        self._own_memory: tuple[SharedMemory, drafter_pb2.SharedMemory] | None = None
        self._memory: SharedMemory | None = None  # once the drafter has opened it

    @property
    def way(self) -> Transport:
        """Of the states. On a CPU, gloo and a shared file stand in for NCCL and CUDA IPC."""
        return "ipc" if self._memory else "nccl" if self._link else "grpc"

    @property
    def is_sending(self) -> bool:
        return self._transfer is not None and not self._transfer.done()

    def ask_for_link(self, greeting: drafter_pb2.HandshakeRequest) -> None:
        """Unasked, NCCL is used only within one machine, since its ports take no token."""
        may_link = not self._is_inline and self._wanted == "auto" and is_loopback(self._host)
        if self._wanted == "nccl" or may_link:
            greeting.link_device = self.device_id
        if link := self._link:  # so the drafter can tell if both ends are in step
            greeting.link_port, greeting.link_transfers = link.port, link.num_transfers

    def open(self, handshake: drafter_pb2.HandshakeResponse) -> None:
        if handshake.shortcut_key and self._wanted != "grpc":
            with suppress(OSError):  # the drafter is on another machine, or has no place left
                self._shortcut = LocalChannel(handshake.shortcut_key)
        if self._is_inline or not handshake.tap_layers or handshake.keeps_link:
            return
        self._close_link()
        if handshake.link_port:
            obstacle = self._open_link(handshake.link_port)
        elif handshake.device == self.device_id:
            obstacle = self._share_memory(handshake)
        else:
            obstacle = handshake.why_no_link or "the drafter is on another device"
        if obstacle:
            log.warning("Hidden states go through the host, since %s.", obstacle)
        else:
            names = ("gloo", "shared memory") if self.device_id == "cpu" else ("NCCL", "CUDA IPC")
            log.info("Hidden states go by %s.", names[self.way == "ipc"])

    def end_epoch(self) -> None:
        """A link whose last transfer has finished stays, since another takes seconds to build."""
        if self._shortcut:
            self._shortcut.close()
        self._shortcut = self._memory = None
        if self._transfer and (self.is_sending or self._transfer.exception()):
            self._close_link()

    def close(self) -> None:
        self.end_epoch()
        self._close_link()

    def send_states(self, contexts: Sequence[Context], *, is_backlog: bool) -> list[bytes]:
        """With one gather, which nothing waits for. Returns what the call itself must carry."""
        parts, nothing = [context.states for context in contexts], [b""] * len(contexts)
        if not (num_rows := sum([len(part.places) for part in parts])):
            return nothing
        shape = num_rows, *parts[0].row_shape
        if memory := self._memory:
            gather(parts, memory.view(shape, STATE_DTYPE, at_end=is_backlog))
            memory.mark_written()
            return nothing
        if self._link:
            # A backlog may still be under way when its rows are written over.
            copy = parts[0].table.new_empty(shape) if is_backlog else None
            self._transfer = self._link.transfer(gather(parts, copy).contiguous())
            return nothing
        return _encode(parts)

    def exchange(
        self, message: drafter_pb2.DraftRequest, seconds: float
    ) -> drafter_pb2.DraftResponse:
        if not (shortcut := self._shortcut):
            return self._stub.Draft(message, seconds, self._metadata)
        reply = shortcut.call(message.SerializeToString(), seconds)
        return drafter_pb2.DraftResponse.FromString(reply)

    def _open_link(self, port: int) -> str:
        link = TensorLink.to_receiver(self._host, port, self._device)
        try:
            link.ready.result(SET_UP_SECONDS)
        except OSError as error:
            link.close()
            return f"the link cannot be set up ({str(error) or 'it took too long'})"
        self._link = link
        return ""

    def _share_memory(self, handshake: drafter_pb2.HandshakeResponse) -> str:
        if not (shortcut := self._shortcut):
            return "the drafter's Unix socket is out of reach"
        try:
            size = MAX_ROUND_BYTES + MAX_DIRECT_BYTES
            memory, handle = self._own_memory = self._own_memory or SharedMemory.create(
                size, self._device
            )
            offer = drafter_pb2.DraftRequest(epoch=handshake.epoch, shared_memory=handle)
            shortcut.call(offer.SerializeToString(), OPENING_SECONDS)
        except (OSError, RuntimeError) as error:
            shortcut.close()
            self._shortcut = None
            with suppress(OSError):
                self._shortcut = LocalChannel(handshake.shortcut_key)
            return f"memory cannot be shared ({error})"
        self._memory = memory
        return ""

    def _close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = self._transfer = None


def _encode(parts: Sequence[StateRows]) -> list[bytes]:
    size, data = parts[0].row_bytes, parts[0].raw
    if data and not parts[0].taps:
        return [b"".join([data[at * size : (at + 1) * size] for at in one.places]) for one in parts]
    gathered = encode_tensor(gather(parts))
    ends = accumulate([len(part.places) * size for part in parts], initial=0)
    return [gathered[start:end] for start, end in pairwise(ends)]
