"""The drafter's gRPC service."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from paradraft.drafter.local import LocalDrafter
from paradraft.errors import UserError
from paradraft.rpc import drafter_pb2, drafter_pb2_grpc
from paradraft.rpc.messages import decode_sampling
from paradraft.rpc.shortcut import ShortcutServer
from paradraft.rpc.tensors import decode_tensor
from paradraft.rpc.transport import SERVER_OPTIONS, listen
from paradraft.speculation.interface import STATE_DTYPE, Context, DraftRequest

MAX_QUEUED_CALLS = 1024


class _StaleEpochError(UserError):
    pass


class DrafterService(drafter_pb2_grpc.DrafterServicer):
    def __init__(self, drafter: LocalDrafter) -> None:
        self._drafter = drafter
        self._lock = threading.Lock()
        self.shortcut = ShortcutServer(self._draft_by_shortcut)

    def Handshake(
        self, request: drafter_pb2.HandshakeRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.HandshakeResponse:
        if request.model_fingerprint != self._drafter.model_fingerprint:
            context.abort(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"The drafter was started for {self._drafter.model}, "
                f"but the verifier runs another model, {request.model}.",
            )
        with self._lock:
            self._drafter.begin_epoch()
        spec = self._drafter.spec
        return drafter_pb2.HandshakeResponse(**vars(spec), shortcut=self.shortcut.name)

    def Extend(
        self, request: drafter_pb2.ExtendRequest, context: grpc.ServicerContext
    ) -> drafter_pb2.ExtendResponse:
        with _aborting(context), self._in_epoch(request.epoch):
            self._drafter.extend([self._decode(message) for message in request.contexts])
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

    def _draft_by_shortcut(self, request: bytes) -> bytes:
        return self._draft(drafter_pb2.DraftRequest.FromString(request)).SerializeToString()

    def _draft(self, request: drafter_pb2.DraftRequest) -> drafter_pb2.DraftResponse:
        with self._in_epoch(request.epoch):
            requests = [
                DraftRequest(
                    self._decode(sequence.context),
                    sequence.num_tokens,
                    decode_sampling(sequence.sampling),
                    sequence.wants_distributions,
                )
                for sequence in request.sequences
            ]
            drafts = self._drafter.draft(requests)
        reply = drafter_pb2.DraftResponse(round=request.round)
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

    def _decode(self, message: drafter_pb2.Context) -> Context:
        config, tokens = self._drafter.config, list(message.next_tokens)
        shape = (len(tokens), len(config.tap_layers), config.state_width)
        states = decode_tensor(message.states, STATE_DTYPE, *shape)
        if max(tokens) >= config.decoder.vocab_size:
            raise UserError(f"Token id {max(tokens)} is outside the vocabulary.")
        return Context(message.sequence_id, message.start, states, tokens)


@contextmanager
def _aborting(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except _StaleEpochError as error:
        context.abort(grpc.StatusCode.ABORTED, str(error))
    except UserError as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


@contextmanager
def serving(drafter: LocalDrafter, host: str, port: int) -> Iterator[str]:
    """Gives the address."""
    one_at_a_time = ThreadPoolExecutor(max_workers=1)
    server = grpc.server(
        one_at_a_time, options=SERVER_OPTIONS, maximum_concurrent_rpcs=MAX_QUEUED_CALLS
    )
    address, service = listen(server, host, port), DrafterService(drafter)
    drafter_pb2_grpc.add_DrafterServicer_to_server(service, server)
    server.start()
    try:
        yield address
    finally:
        service.shortcut.close()
        server.stop(grace=None).wait()
