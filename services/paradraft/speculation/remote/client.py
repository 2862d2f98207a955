"""The client of a drafter worker. A drafter that is late, dead or wrong costs only speed."""

import logging
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import grpc
import torch
from google.protobuf.message import DecodeError

from paradraft.core.deployment import MAX_SWAP_SECONDS, DrafterChoice
from paradraft.core.errors import OverloadedError, UserError
from paradraft.core.generation import MAX_DRAFT_TOKENS, Transport
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.messages import encode_sampling
from paradraft.rpc.probe import PATIENCE_SECONDS
from paradraft.rpc.security import call_metadata, open_channel
from paradraft.rpc.tensor_link import identify
from paradraft.rpc.transport import host_of
from paradraft.speculation.interface import (
    NO_DRAFT,
    Context,
    Distribution,
    Draft,
    DrafterSpec,
    DraftRequest,
    check_taps,
)
from paradraft.speculation.remote.transport import DrafterTransport

log = logging.getLogger(__name__)

HANDSHAKE_SECONDS = 2.0
BACKGROUND_CALL_SECONDS = 30.0
FIRST_PROBE_SECONDS = 0.1
LATER_PROBE_SECONDS = 0.5
SLOWEST_PROBE_SECONDS = 5.0
MAX_EXTRA_SECONDS = 20.0  # a drafter must not make a step look stalled
ROUNDS_TO_REGAIN_TRUST = 50


class RemoteDrafter:
    """After a miss it is not called again until a background probe gets a new handshake."""

    def __init__(
        self,
        address: str,
        *,
        model: str,
        fingerprint: tuple[str, str],
        layers: Collection[int],
        round_seconds: float,
        transport: Transport = "auto",
        device: torch.device | None = None,
    ) -> None:
        """`layers` are those that can be tapped, and their states lie on `device`."""
        self.num_misses, self.pass_seconds, self.reading_seconds = 0, 0.0, 0.0
        self.worker: drafter_pb2.HandshakeResponse | None = None  # as it last described itself
        self._address = address
        self._greeting = drafter_pb2.HandshakeRequest(
            model=model, model_fingerprint=fingerprint[0], layers_fingerprint=fingerprint[1]
        )
        self._device = device or torch.device("cpu")
        if transport == "nccl":
            self._greeting.link_device = identify(self._device)
        self._layers = layers
        self._round_seconds, self._extra_seconds = round_seconds, 0.0
        self._channel, self._metadata = open_channel(address), call_metadata()
        self._stub = drafter_pb2_grpc.DrafterStub(self._channel)
        self._transport = transport
        self._route = DrafterTransport(self._stub)
        self._spec: DrafterSpec | None = None
        self._epoch = 0
        self._round = 0
        self._last_missed_round = 0
        self._probe_seconds = FIRST_PROBE_SECONDS
        self._extension: grpc.Future[Any] | None = None
        self._closed = threading.Event()

    def connect(self, *, may_refuse: bool = True) -> None:
        """A drafter that is not there yet is awaited. One that does not fit may be refused."""
        try:
            self._shake_hands()
        except (grpc.RpcError, UserError) as error:
            if may_refuse and isinstance(error, UserError):
                raise
            self._lose(_describe(error))

    def load(self, choice: DrafterChoice) -> None:
        """Before `connect`, which then gets that drafter."""
        request = drafter_pb2.LoadRequest(
            source=choice.source,
            version=choice.version,
            layers=self._layers,
            greeting=self._greeting,
        )
        try:
            self._stub.Ping(drafter_pb2.PingRequest(), PATIENCE_SECONDS, self._metadata)
            self._stub.Load(request, MAX_SWAP_SECONDS, self._metadata)
        except grpc.RpcError as error:
            match error.code():
                case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.FAILED_PRECONDITION:
                    raise UserError(str(error.details())) from error
                case grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise OverloadedError(error.details()) from error
            raise ConnectionError(f"its drafter worker is away ({error.code().name})") from error

    def try_handshake(self) -> DrafterSpec | None:
        """In place of `connect`, for a caller that does the waiting itself."""
        with suppress(grpc.RpcError):
            self._shake_hands()
        return self._spec

    def close(self) -> None:
        self._closed.set()
        self._channel.close()
        self._route.close()

    @property
    def has_link(self) -> bool:
        return self._route.has_link

    @property
    def is_available(self) -> bool:
        extension = self._extension
        return self._spec is not None and (extension is None or extension.done())

    @property
    def spec(self) -> DrafterSpec | None:
        if self._extension is not None:
            if not self._extension.done():
                return None
            error, self._extension = self._extension.exception(), None
            if error is not None:
                self._lose(_describe(error))
        return self._spec

    def extend(self, contexts: Sequence[Context]) -> None:
        """Waits as long as for a round. After that it goes on in the background, and is no miss."""
        request = drafter_pb2.ExtendRequest(epoch=self._epoch, contexts=self._route.pack(contexts))
        call = self._stub.Extend.future(request, BACKGROUND_CALL_SECONDS, self._metadata)
        try:
            call.exception(timeout=self._round_seconds)
        except grpc.FutureTimeoutError:
            if self._route.is_sending:  # which would go on spinning on the verifier's GPU
                self._lose("it does not take the states")
                return
        self._extension = call

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        self._round += 1
        message = drafter_pb2.DraftRequest(epoch=self._epoch, round=self._round)
        packed = self._route.pack([request.context for request in requests])
        for context, request in zip(packed, requests, strict=True):
            message.sequences.add(
                context=context,
                num_tokens=request.num_tokens,
                sampling=encode_sampling(request.sampling),
                wants_distributions=request.wants_distributions,
                give_up_below=request.give_up_below,
                reading_allowance=request.reading_allowance,
            )
        try:
            reply = self._route.exchange(message, self._round_seconds + self._extra_seconds)
        except (grpc.RpcError, OSError, DecodeError) as error:
            self._lose(_describe(error))
            return [NO_DRAFT] * len(requests)
        if reply.round != self._round or len(reply.drafts) != len(requests):
            self._lose("its reply does not match the round")
            return [NO_DRAFT] * len(requests)
        self.pass_seconds, self.reading_seconds = reply.pass_seconds, reply.reading_seconds
        return list(map(_decode, reply.drafts))

    def release(self, sequence_id: int) -> None:
        if self._spec is not None:  # otherwise the next handshake clears it
            request = drafter_pb2.ReleaseRequest(epoch=self._epoch, sequence_id=sequence_id)
            call = self._stub.Release.future(request, BACKGROUND_CALL_SECONDS, self._metadata)
            call.add_done_callback(lambda _: None)  # gRPC cancels a call that nobody refers to

    def _shake_hands(self) -> None:
        self._route.end_epoch()
        greeting = drafter_pb2.HandshakeRequest()
        greeting.CopyFrom(self._greeting)
        greeting.link_port, greeting.link_transfers = self._route.link_so_far
        try:
            reply = self._stub.Handshake(greeting, HANDSHAKE_SECONDS, self._metadata)
        except grpc.RpcError as error:
            if error.code() in (
                grpc.StatusCode.FAILED_PRECONDITION,
                grpc.StatusCode.UNAUTHENTICATED,
            ):
                raise UserError(str(error.details())) from error
            raise
        taps = tuple(reply.tap_layers)
        check_taps(taps, self._layers)
        if self._transport == "auto":
            self._route.open_shortcut(reply)
        elif self._transport == "nccl" and taps:
            self._route.open_link(reply, host_of(self._address), self._device)
        self._epoch, self.worker = reply.epoch, reply
        self._extra_seconds = max(0, min(reply.extra_seconds, MAX_EXTRA_SECONDS))
        block_size = min(reply.block_size, MAX_DRAFT_TOKENS)
        self._spec = DrafterSpec(reply.epoch, taps, block_size, reply.max_context)

    def _lose(self, reason: str) -> None:
        log.warning("Decoding without the drafter at %s: %s", self._address, reason)
        self._spec = None
        self._route.end_epoch()
        self.num_misses += 1
        # One that shakes hands but misses every round must not cost a deadline at every probe.
        if self._round - self._last_missed_round >= ROUNDS_TO_REGAIN_TRUST:
            self._probe_seconds = FIRST_PROBE_SECONDS
        self._last_missed_round = self._round
        threading.Thread(target=self._probe, name="drafter-probe", daemon=True).start()

    def _probe(self) -> None:
        delay = self._probe_seconds
        self._probe_seconds = min(2 * delay, SLOWEST_PROBE_SECONDS)
        while not self._closed.wait(delay):
            try:
                self._shake_hands()
            except UserError as error:
                delay = SLOWEST_PROBE_SECONDS
                log.error("Refusing the drafter at %s: %s", self._address, error)
            except (grpc.RpcError, ValueError):  # ValueError: the channel has just been closed
                delay = LATER_PROBE_SECONDS
            except Exception:  # nothing else would ever probe again
                delay = SLOWEST_PROBE_SECONDS
                log.exception("Cannot shake hands with the drafter at %s.", self._address)
            else:
                log.info("The drafter at %s is answering.", self._address)
                return


def _decode(message: drafter_pb2.DraftResponse.Draft) -> Draft:
    distributions = [
        Distribution(list(one.tokens), list(one.probabilities)) for one in message.distributions
    ]
    return Draft(list(message.tokens), list(message.confidences), "model", distributions)


def _describe(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.Call) else str(error)
