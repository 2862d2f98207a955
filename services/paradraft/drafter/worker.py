"""The drafter's gRPC service."""

import logging
import math
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate, pairwise

import grpc
import torch

from paradraft.core.errors import OverloadedError, UserError, is_lack_of_memory
from paradraft.core.generation import check_tokens
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.inbox import Inbox, StaleEpochError
from paradraft.drafter.loading import LoadedDrafter, load_drafter
from paradraft.kernels.hardware import open_backend
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.local_channel import LocalServer
from paradraft.rpc.local_stream import status_of
from paradraft.rpc.messages import decode_sampling
from paradraft.rpc.security import TokenCheck, listen
from paradraft.rpc.transport import MAX_DETAILS, SERVER_OPTIONS, host_of
from paradraft.speculation.interface import Context, DraftRequest, check_taps
from paradraft.speculation.states import NO_STATES, STATE_DTYPE, StateRows

log = logging.getLogger(__name__)

MAX_QUEUED_CALLS = 1024
_GREEDY = Sampling()


class DrafterService(drafter_pb2_grpc.DrafterServicer):
    def __init__(self, drafter: LoadedDrafter, version: int, hardware: Hardware) -> None:
        self._hardware = hardware
        self._drafter = drafter
        self._latest = drafter, version  # which the next handshake puts in its place
        self._lock = threading.Lock()
        self._shortcut = LocalServer(self._draft_by_shortcut)
        self._inbox = Inbox(drafter.device)

    def close(self) -> None:
        self._shortcut.close()
        self._inbox.close()

    def Handshake(
        self, request: drafter_pb2.HandshakeRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.HandshakeResponse:
        self._check_model(request, context)
        with self._lock:
            self._drafter, version = self._latest
            self._drafter.begin_epoch()
            reply = drafter_pb2.HandshakeResponse(
                **vars(self._drafter.spec),
                shortcut_key=self._shortcut.key,
                source=self._drafter.source,
                version=version,
                pid=os.getpid(),
                node=socket.gethostname(),
            )
            self._inbox.begin_epoch(request, reply, host_of(context.peer()))
        return reply

    def Extend(
        self, request: drafter_pb2.ExtendRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ExtendResponse:
        with _aborting(context), self._in_epoch(request.epoch):
            with self._unpacking(request.contexts, is_backlog=True) as contexts:
                self._drafter.extend(contexts)
            if (device := self._drafter.device).type == "cuda":  # the reply frees the shared memory
                torch.cuda.current_stream(device).synchronize()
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
                f"but the verifier runs another model, {greeting.model}, or another --lora.",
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

    def _draft_by_shortcut(self, data: bytes) -> bytes:
        request = drafter_pb2.DraftRequest.FromString(data)
        if not request.HasField("shared_memory"):
            return self._draft(request).SerializeToString()
        with self._in_epoch(request.epoch):  # only here is the caller known to be this user
            self._inbox.open_memory(request.shared_memory)
        return b""

    def _draft(self, request: drafter_pb2.DraftRequest) -> drafter_pb2.DraftResponse:
        sequences = request.sequences[:]
        with self._in_epoch(request.epoch):
            with self._unpacking([one.context for one in sequences], is_backlog=False) as contexts:
                drafts = self._drafter.draft(list(map(_read_request, sequences, contexts)))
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
                raise StaleEpochError("That epoch is over. Shake hands again.")
            yield

    @contextmanager
    def _unpacking(
        self, messages: Sequence[drafter_pb2.Context], *, is_backlog: bool
    ) -> Iterator[list[Context]]:
        model, num_taps = self._drafter.model.dimensions, len(self._drafter.spec.tap_layers)
        contexts = [
            Context(
                m.sequence_id, m.start, NO_STATES, m.next_tokens[:], m.first_token, m.cache_salt
            )
            for m in messages
        ]
        tokens = [token for one in contexts for token in (one.first_token, *one.next_tokens)]
        check_tokens(tokens, model.vocab_size, "the context")
        if not (num_taps and messages):
            yield contexts
            return
        sizes, pieces = [len(one.next_tokens) for one in contexts], [m.states for m in messages]
        row_bytes = num_taps * model.hidden_size * STATE_DTYPE.itemsize
        if not all(sizes) or (
            any(pieces) and [*map(len, pieces)] != [n * row_bytes for n in sizes]
        ):
            raise UserError(f"A context needs tokens, and {row_bytes} bytes of states for each.")
        shape = sum(sizes), num_taps, model.hidden_size
        with self._inbox.taking(pieces, shape, is_backlog=is_backlog) as states:
            yield [
                Context(one.sequence_id, one.start, StateRows(states, range(*own)), one.next_tokens)
                for one, own in zip(contexts, pairwise(accumulate(sizes, initial=0)), strict=True)
            ]


def _read_request(sequence: drafter_pb2.DraftRequest.Sequence, context: Context) -> DraftRequest:
    return DraftRequest(
        context,
        sequence.num_tokens,
        decode_sampling(sequence.sampling) if sequence.HasField("sampling") else _GREEDY,
        sequence.wants_distributions,
        sequence.give_up_below,
        sequence.reading_allowance if sequence.HasField("reading_allowance") else math.inf,
        sequence.turn_seconds or math.inf,
    )


@contextmanager
def _aborting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except StaleEpochError as error:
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
