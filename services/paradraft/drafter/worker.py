"""The drafter's gRPC service."""

import logging
import math
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import torch
from torch import Tensor

from paradraft.core.errors import OverloadedError, UserError, is_lack_of_memory
from paradraft.core.generation import check_tokens
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.loading import LoadedDrafter, load_drafter
from paradraft.kernels.hardware import open_backend
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.local_channel import LocalServer
from paradraft.rpc.local_stream import status_of
from paradraft.rpc.messages import decode_sampling
from paradraft.rpc.security import TokenCheck, listen
from paradraft.rpc.tensor_link import TRANSFER_SECONDS, TensorLink, identify, why_no_link
from paradraft.rpc.tensors import decode_tensor
from paradraft.rpc.transport import MAX_DETAILS, MAX_MESSAGE_BYTES, SERVER_OPTIONS, host_of
from paradraft.speculation.interface import STATE_DTYPE, Context, DraftRequest, check_taps
from paradraft.speculation.sources.context_sync import NO_STATES

log = logging.getLogger(__name__)

MAX_QUEUED_CALLS = 1024


class _StaleEpochError(UserError):
    pass


class DrafterService(drafter_pb2_grpc.DrafterServicer):
    def __init__(self, drafter: LoadedDrafter, version: int, hardware: Hardware) -> None:
        self._hardware = hardware
        self._drafter = drafter
        self._latest = drafter, version  # which the next handshake puts in its place
        self._lock = threading.Lock()
        self._shortcut = LocalServer(self._draft_by_shortcut)
        self._link: TensorLink | None = None

    def close(self) -> None:
        self._shortcut.close()
        self._close_link()

    def Handshake(
        self, request: drafter_pb2.HandshakeRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.HandshakeResponse:
        self._check_model(request, context)
        with self._lock:
            self._drafter, version = self._latest
            self._drafter.begin_epoch()
            counted = self._link and (self._link.port, self._link.num_transfers)
            if counted != (request.link_port, request.link_transfers):
                self._close_link()
        reply = drafter_pb2.HandshakeResponse(
            **vars(self._drafter.spec),
            shortcut_key=self._shortcut.key,
            keeps_link=bool(self._link),
            source=self._drafter.source,
            version=version,
            pid=os.getpid(),
            node=socket.gethostname(),
        )
        if request.link_device and reply.tap_layers and not self._link:
            device = self._drafter.device
            reply.why_no_link = why_no_link(request.link_device, identify(device))
            if not reply.why_no_link:
                self._link = TensorLink.from_sender(host_of(context.peer()), device)
                reply.link_port = self._link.port
        return reply

    def Extend(
        self, request: drafter_pb2.ExtendRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ExtendResponse:
        with _aborting(context), self._in_epoch(request.epoch):
            self._drafter.extend(self._unpack(request.contexts))
        return drafter_pb2.ExtendResponse()

    def Draft(
        self, request: drafter_pb2.DraftRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.DraftResponse:
        with _aborting(context):
            return self._draft(request)

    def Release(
        self, request: drafter_pb2.ReleaseRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ReleaseResponse:
        with _aborting(context), self._in_epoch(request.epoch):
            self._drafter.release(request.sequence_id)
        return drafter_pb2.ReleaseResponse()

    def Ping(
        self, request: drafter_pb2.PingRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.PingResponse:
        with self._lock:
            return drafter_pb2.PingResponse()

    def Load(
        self, request: drafter_pb2.LoadRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.LoadResponse:
        self._check_model(request.greeting, context)
        if (request.source, request.version) != (self._latest[0].source, self._latest[1]):
            with _aborting(context):
                self._latest = self._load(request.source, request.layers), request.version
            log.info("Loaded the drafter %r as version %d.", request.source, request.version)
        return drafter_pb2.LoadResponse()

    # The other calls share one thread, which keeps them in order and must not wait for this.
    Load.experimental_thread_pool = ThreadPoolExecutor(1)  # type: ignore[attr-defined]

    def _check_model(
        self, greeting: drafter_pb2.HandshakeRequest, context: grpc.ServicerContext
    ) -> None:
        own = self._drafter.model_fingerprint
        if not own.fits(greeting.model_fingerprint, greeting.layers_fingerprint):
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"The drafter was started for {self._drafter.model.name}, "
                f"but the verifier runs another model, {greeting.model}.",
            )

    def _load(self, source: str, layers: Sequence[int]) -> LoadedDrafter:
        try:
            backend = open_backend(self._hardware)  # its own, since a backend frees all or nothing
            drafter = load_drafter(source, self._drafter.model, backend)
        except (UserError, OSError, RuntimeError, ValueError, MemoryError) as error:
            if is_lack_of_memory(error):
                raise OverloadedError(f"The drafter {source} finds no memory: {error}") from error
            if isinstance(error, UserError):
                raise
            raise UserError(f"Cannot load the drafter {source}: {error}") from error
        check_taps(drafter.spec.tap_layers, layers)
        return drafter

    def _draft_by_shortcut(self, request: bytes) -> bytes:
        return self._draft(drafter_pb2.DraftRequest.FromString(request)).SerializeToString()

    def _draft(self, request: drafter_pb2.DraftRequest) -> drafter_pb2.DraftResponse:
        with self._in_epoch(request.epoch):
            contexts = self._unpack([sequence.context for sequence in request.sequences])
            requests = [
                DraftRequest(
                    context,
                    sequence.num_tokens,
                    decode_sampling(sequence.sampling),
                    sequence.wants_distributions,
                    sequence.give_up_below,
                    sequence.reading_allowance
                    if sequence.HasField("reading_allowance")
                    else math.inf,
                )
                for context, sequence in zip(contexts, request.sequences, strict=True)
            ]
            drafts = self._drafter.draft(requests)
            reply = drafter_pb2.DraftResponse(
                round=request.round,
                pass_seconds=self._drafter.pass_seconds,
                reading_seconds=self._drafter.reading_seconds,
            )
        for draft in drafts:
            message = reply.drafts.add(tokens=draft.tokens, confidences=draft.confidences)
            for tokens, probabilities in draft.distributions:
                message.distributions.add(tokens=tokens, probabilities=probabilities)
        return reply

    @contextmanager
    def _in_epoch(self, epoch: int) -> Iterator[None]:
        with self._lock:
            if epoch != self._drafter.spec.epoch:
                raise _StaleEpochError("That epoch is over. Shake hands again.")
            yield

    def _unpack(self, messages: Sequence[drafter_pb2.Context]) -> list[Context]:
        model, sizes = self._drafter.model.dimensions, [len(one.next_tokens) for one in messages]
        row = len(self._drafter.spec.tap_layers), model.hidden_size
        states: Iterable[Tensor]
        if not self._drafter.spec.tap_layers:
            states = [NO_STATES] * len(messages)
        elif self._link and all(sizes) and not any(one.states for one in messages):
            states = self._receive(self._link, sum(sizes), *row).split(sizes)
        else:
            states = (
                decode_tensor(m.states, STATE_DTYPE, len(m.next_tokens), *row) for m in messages
            )
        contexts = [
            Context(m.sequence_id, m.start, own, list(m.next_tokens), m.first_token, m.cache_salt)
            for m, own in zip(messages, states, strict=True)
        ]
        for context in contexts:
            tokens = [context.first_token, *context.next_tokens]
            check_tokens(tokens, model.vocab_size, "the context")
        return contexts

    def _receive(self, link: TensorLink, *shape: int) -> Tensor:
        if not 0 < math.prod(shape) * STATE_DTYPE.itemsize <= MAX_MESSAGE_BYTES:
            raise UserError(f"A call's states take 1 to {MAX_MESSAGE_BYTES} bytes.")
        states = torch.empty(shape, dtype=STATE_DTYPE, device=link.device)
        try:
            link.transfer(states).result(TRANSFER_SECONDS)
        except OSError as error:
            self._close_link()
            raise _StaleEpochError(f"The states did not come: {error}") from error
        return states

    def _close_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None


@contextmanager
def _aborting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except _StaleEpochError as error:
        context.abort(grpc.StatusCode.ABORTED, str(error))
    except (UserError, OverloadedError) as error:
        context.abort(status_of(error), str(error)[:MAX_DETAILS])


@contextmanager
def serving(
    drafter: LoadedDrafter, host: str, port: int, version: int = 0, hardware: Hardware | None = None
) -> Iterator[str]:
    """Gives the address."""
    one_at_a_time = ThreadPoolExecutor(max_workers=1)
    server = grpc.server(
        one_at_a_time,
        interceptors=[TokenCheck()],
        options=SERVER_OPTIONS,
        maximum_concurrent_rpcs=MAX_QUEUED_CALLS,
    )
    address, service = (
        listen(server, host, port),
        DrafterService(drafter, version, hardware or Hardware()),
    )
    del drafter  # so that a swap frees it
    drafter_pb2_grpc.add_DrafterServicer_to_server(service, server)
    server.start()
    try:
        yield address
    finally:
        service.close()
        server.stop(grace=None).wait()
