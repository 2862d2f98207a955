"""The client of a drafter worker. A drafter that is late, dead or wrong costs only speed."""

import logging
import math
import threading
import time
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
        self._layers = layers
        self._round_seconds, self._extra_seconds = round_seconds, 0.0
        self._channel, self._metadata = open_channel(address), call_metadata()
        self._stub = drafter_pb2_grpc.DrafterStub(self._channel)
        device = device or torch.device("cpu")
        self._route = DrafterTransport(self._stub, transport, host_of(address), device)
        self._spec: DrafterSpec | None = None
        self._epoch = 0
        self._round = 0
        self._last_missed_round = 0
        self._probe_seconds = FIRST_PROBE_SECONDS
        self._extension: grpc.Future[Any] | None = None
        self._extension_deadline = 0.0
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
    def way(self) -> Transport:
        return self._route.way

    @property
    def reads_beside(self) -> bool:
        return self.way != "grpc"

    @property
    def is_available(self) -> bool:
        return self._spec is not None and not self._is_overdue

    @property
    def spec(self) -> DrafterSpec | None:
        if self._is_overdue:
            if self._route.is_sending:  # which would go on spinning on the verifier's GPU
                self._lose("it does not take the states")
            return None
        if self._extension is not None and self._extension.done():
            error, self._extension = self._extension.exception(), None
            if error is not None:
                self._lose(_describe(error))
        return self._spec

    def extend(self, contexts: Sequence[Context]) -> None:
        """It has as long as a round. After that it goes on in the background, and is no miss."""
        request = drafter_pb2.ExtendRequest(epoch=self._epoch)
        states = self._route.send_states(contexts, is_backlog=True)
        for context, own in zip(contexts, states, strict=True):
            _fill(request.contexts.add(), context, own)
        self._extension_deadline = time.monotonic() + self._round_seconds
        self._extension = self._stub.Extend.future(request, BACKGROUND_CALL_SECONDS, self._metadata)

    def await_backlog(self) -> None:
        if self._extension is not None:
            with suppress(grpc.FutureTimeoutError):
                self._extension.exception(max(0, self._extension_deadline - time.monotonic()))

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        self._round += 1
        message = drafter_pb2.DraftRequest(epoch=self._epoch, round=self._round)
        states = self._route.send_states([one.context for one in requests], is_backlog=False)
        for request, own in zip(requests, states, strict=True):
            context, num_tokens, sampling, wants_distributions, give_up_below, allowance, turn = (
                request
            )
            sequence = message.sequences.add()  # assignments are quicker than keywords
            sequence.num_tokens, sequence.give_up_below = num_tokens, give_up_below
            _fill(sequence.context, context, own)
            if not sampling.is_greedy:
                sequence.sampling.CopyFrom(encode_sampling(sampling))
            if wants_distributions:
                sequence.wants_distributions = True
            if allowance < math.inf:
                sequence.reading_allowance = allowance
            if turn < math.inf:
                sequence.turn_seconds = turn
        try:
            reply = self._route.exchange(message, self._round_seconds + self._extra_seconds)
        except (grpc.RpcError, OSError, DecodeError) as error:
            self._lose(_describe(error))
            return [NO_DRAFT] * len(requests)
        if reply.round != self._round or len(reply.drafts) != len(requests):
            self._lose("its reply does not match the round")
            return [NO_DRAFT] * len(requests)
        self.pass_seconds, self.reading_seconds = reply.pass_seconds, reply.reading_seconds
        return list(map(_decode, reply.drafts[:], requests))

    def release(self, sequence_id: int) -> None:
        if self._spec is not None:  # otherwise the next handshake clears it
            request = drafter_pb2.ReleaseRequest(epoch=self._epoch, sequence_id=sequence_id)
            call = self._stub.Release.future(request, BACKGROUND_CALL_SECONDS, self._metadata)
            call.add_done_callback(lambda _: None)  # gRPC cancels a call that nobody refers to

    @property
    def _is_overdue(self) -> bool:
        call = self._extension
        return call is not None and not call.done() and time.monotonic() >= self._extension_deadline

    def _shake_hands(self) -> None:
        self._route.end_epoch()
        greeting = drafter_pb2.HandshakeRequest()
        greeting.CopyFrom(self._greeting)
        self._route.ask_for_link(greeting)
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
        self._route.open(reply)
        self._epoch, self.worker = reply.epoch, reply
        self._extra_seconds = max(0, min(reply.extra_seconds, MAX_EXTRA_SECONDS))
        block_size = min(reply.block_size, MAX_DRAFT_TOKENS)
        self._spec = DrafterSpec(reply.epoch, taps, block_size, reply.max_context)

    def _lose(self, reason: str) -> None:
        log.warning("Decoding without the drafter at %s: %s", self._address, reason)
        self._spec = self._extension = None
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


def _fill(message: drafter_pb2.Context, context: Context, states: bytes) -> None:
    message.sequence_id, message.start = context.sequence_id, context.start
    message.next_tokens.extend(context.next_tokens)
    if states:
        message.states = states
    elif not context.start:
        message.first_token, message.cache_salt = context.first_token, context.cache_salt


def _decode(message: drafter_pb2.DraftResponse.Draft, request: DraftRequest) -> Draft:
    if not request.wants_distributions:
        return Draft(message.tokens[:], message.confidences[:])
    distributions = [Distribution(d.tokens[:], d.probabilities[:]) for d in message.distributions]
    return Draft(message.tokens[:], message.confidences[:], "model", distributions)


def _describe(error: Exception) -> str:
    return f"{error.code().name}: {error.details()}" if isinstance(error, grpc.Call) else str(error)
