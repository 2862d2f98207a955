"""The way by which rounds and their states reach a drafter."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

import torch

from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.local_channel import LocalChannel
from paradraft.rpc.security import call_metadata
from paradraft.rpc.tensor_link import SET_UP_SECONDS, TensorLink
from paradraft.rpc.tensors import encode_tensor
from paradraft.speculation.interface import Context

log = logging.getLogger(__name__)


class DrafterTransport:
    """It is plain gRPC until a faster way is opened."""

    def __init__(self, stub: drafter_pb2_grpc.DrafterStub) -> None:
        self._stub, self._metadata = stub, call_metadata()
        self._shortcut: LocalChannel | None = None
        self._link: TensorLink | None = None
        self._transfer: Future[None] | None = None

    @property
    def has_link(self) -> bool:
        return self._link is not None

    @property
    def is_sending(self) -> bool:
        return self._transfer is not None and not self._transfer.done()

    @property
    def link_so_far(self) -> tuple[int, int]:
        """Its port and its transfers, by which the drafter tells if both ends are in step."""
        link = self._link
        return (link.port, link.num_transfers) if link else (0, 0)

    def open_shortcut(self, handshake: drafter_pb2.HandshakeResponse) -> None:
        if handshake.shortcut_key:
            with suppress(OSError):  # the drafter is on another machine, or has no place left
                self._shortcut = LocalChannel(handshake.shortcut_key)

    def open_link(
        self, handshake: drafter_pb2.HandshakeResponse, host: str, device: torch.device
    ) -> None:
        if handshake.keeps_link:
            return
        self._close_link()
        obstacle = handshake.why_no_link or "the drafter offers no link"
        if handshake.link_port:
            link = TensorLink.to_receiver(host, handshake.link_port, device)
            try:
                link.ready.result(SET_UP_SECONDS)
            except OSError as error:
                link.close()
                obstacle = f"the link cannot be set up ({str(error) or 'it took too long'})"
            else:
                self._link = link
                log.info("Hidden states go by %s.", "gloo" if device.type == "cpu" else "NCCL")
                return
        log.warning("Hidden states go by gRPC in spite of --transport nccl: %s.", obstacle)

    def end_epoch(self) -> None:
        """A link whose last transfer has finished stays, since another takes seconds to build."""
        if self._shortcut:
            self._shortcut.close()
        self._shortcut = None
        if self._transfer and (self.is_sending or self._transfer.exception()):
            self._close_link()

    def close(self) -> None:
        self.end_epoch()
        self._close_link()

    def pack(self, contexts: Sequence[Context]) -> list[drafter_pb2.Context]:
        """For one call. With a link the states set out at once, and nothing waits for them."""
        messages = [
            drafter_pb2.Context(
                sequence_id=one.sequence_id,
                start=one.start,
                next_tokens=one.next_tokens,
                first_token=one.first_token,
                cache_salt=one.cache_salt,
            )
            for one in contexts
        ]
        if not (states := torch.cat([context.states for context in contexts])).numel():
            return messages
        if self._link:
            self._transfer = self._link.transfer(states)
            return messages
        data, end = encode_tensor(states), 0  # one copy from the GPU for them all
        for message, context in zip(messages, contexts, strict=True):
            start, end = end, end + context.states.nbytes
            message.states = data[start:end]
        return messages

    def exchange(
        self, message: drafter_pb2.DraftRequest, seconds: float
    ) -> drafter_pb2.DraftResponse:
        if not (shortcut := self._shortcut):
            return self._stub.Draft(message, seconds, self._metadata)
        reply = shortcut.call(message.SerializeToString(), seconds)
        return drafter_pb2.DraftResponse.FromString(reply)

    def _close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = self._transfer = None
