"""A drafter in this process: a network, and the cache of its sequences' context."""

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from paradraft.core.deployment import MTP
from paradraft.core.generation import LARGEST_USUAL_BATCH, MAX_DRAFT_TOKENS
from paradraft.core.sampling import Sampling
from paradraft.drafter.algorithms import NETWORKS
from paradraft.drafter.calls import check_lengths, list_sequences
from paradraft.drafter.checkpoint import Checkpoint, read_checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.context_cache import ContextCache
from paradraft.drafter.mtp_head import read_mtp
from paradraft.drafter.rows import ListedRows
from paradraft.drafter.sampler import DraftSampler
from paradraft.kernels.backend import BLOCK_SIZE, Backend, Span, blocks_for
from paradraft.models.source import ModelSource
from paradraft.speculation.interface import (
    NO_DRAFT,
    Context,
    Draft,
    DrafterSpec,
    DraftRequest,
)
from paradraft.speculation.sources.context_sync import MAX_DIRECT_BYTES, split_context
from paradraft.speculation.states import STATE_DTYPE, StateRows, gather

log = logging.getLogger(__name__)

# The cache holds this many full contexts, if they fit these bytes. Memory is taken as it is used.
CACHED_SEQUENCES = 128
MAX_CACHE_BYTES = {"cpu": 2**30, "cuda": 8 * 2**30}
SPARE_BLOCKS = 3  # a sequence's, for rows that have left the window and for scratch


def count_cache_blocks(config: DrafterConfig, backend: Backend) -> int:
    return min(
        CACHED_SEQUENCES * (blocks_for(config.max_context) + SPARE_BLOCKS),
        MAX_CACHE_BYTES[backend.device.type] // backend.unit_bytes(config.decoder).blocks,
    )


def read_network(source: str, model: ModelSource) -> Checkpoint:
    return read_mtp(model) if source == MTP else read_checkpoint(source, model)


class LocalDrafter:
    is_available, num_misses, pass_seconds, reading_seconds = True, 0, 0.0, 0.0
    reads_beside = False

    def __init__(
        self,
        source: str | Checkpoint,
        model: ModelSource,
        backend: Backend,
        *,
        is_exact: bool = False,
    ) -> None:
        """Unless `is_exact`, the backend may quantise it, which changes no text."""
        backend = backend if is_exact else backend.quantized()
        checkpoint = source if isinstance(source, Checkpoint) else read_network(source, model)
        self.config = config = checkpoint.config
        self.source = source if isinstance(source, str) else ""
        self.model, self.device = model, backend.device
        self.model_fingerprint = checkpoint.model_fingerprint
        self._token_ids = checkpoint.token_ids.to(backend.device, torch.int32)
        num_blocks = count_cache_blocks(config, backend)
        self.network = NETWORKS[config.kind](checkpoint, backend, num_blocks)
        max_context = min(config.max_context, num_blocks * BLOCK_SIZE // 2)
        self.cache = ContextCache(num_blocks, max_context)
        num_drafts = min(config.num_drafts, MAX_DRAFT_TOKENS)
        self.spec = DrafterSpec(0, config.tap_layers, num_drafts, max_context)
        taps = ", ".join(map(str, config.tap_layers))
        log.info("The drafter is %s, and reads the states after %s layers.", config.kind, taps)
        self._graphs = None
        if backend.has_graphs:
            from paradraft.drafter.graphed import GraphedRounds  # which needs Triton

            with backend.working():
                self._graphs = GraphedRounds(self.network, self._token_ids, num_drafts, num_blocks)
        if backend.device.type == "cuda":
            self._warm_up()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.cache.clear()
        self.spec = replace(self.spec, epoch=secrets.randbits(64))

    def extend(self, contexts: Sequence[Context]) -> None:
        self._store(contexts, list_sequences(contexts))

    def await_backlog(self) -> None:
        pass

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        began = time.perf_counter()
        check_lengths(requests)
        busy = list_sequences([request.context for request in requests])
        length = max([1, *(request.num_tokens for request in requests)])
        run = self._draft_eagerly
        if self._graphs and (captured := self._graphs.choose_length(requests, length)):
            requests = self._store_excess(requests, self._graphs.max_rows, busy)
            run, length = self._graphs.draft, captured
        contexts = [request.context for request in requests]
        spans = self._place(contexts, self.network.num_scratch_rows(length), busy)
        drafts = {}
        if spans:
            with self.network.backend.working():
                made = run([requests[index] for index in spans], [*spans.values()], length)
            drafts = dict(zip(spans, made, strict=True))
            self.pass_seconds = time.perf_counter() - began
        return [drafts.get(index, NO_DRAFT) for index in range(len(requests))]

    def release(self, sequence_id: int) -> None:
        self.cache.release(sequence_id)

    def _warm_up(self) -> None:
        """Compiling and capturing would take many deadlines. And vLLM takes what memory is left."""
        shape = 1, len(self.config.tap_layers), self.config.state_width
        row = StateRows.of(torch.ones(shape, dtype=STATE_DTYPE, device=self.device))
        for count in (1, min(MAX_DIRECT_BYTES // row.row_bytes, self.spec.max_context)):
            self._store([Context(0, 0, row._replace(places=[0] * count), [0] * count)], {0})
        for batch in [1] if self._graphs else [1, LARGEST_USUAL_BATCH]:
            contexts = [Context(sequence_id, 0, row, [0]) for sequence_id in range(batch)]
            warm = Sampling(temperature=1, top_p=0.9)
            requests = [DraftRequest(one, self.spec.block_size, warm) for one in contexts]
            requests[0] = requests[0]._replace(wants_distributions=True)  # which no graph serves
            LocalDrafter.draft(self, requests)  # a subclass is not ready yet

    def _draft_eagerly(
        self, requests: Sequence[DraftRequest], spans: Sequence[Span], length: int
    ) -> list[Draft]:
        network, rows = self.network, self._list_rows([one.context for one in requests], spans)
        sampler = DraftSampler(requests, network.backend, self._token_ids)
        drafts = network.draft_in_one_call(rows, sampler, length)
        return drafts or sampler.finish(network.draft(rows, sampler, length))

    def _store_excess(
        self, requests: Sequence[DraftRequest], max_rows: int, busy: set[int]
    ) -> list[DraftRequest]:
        """Leaves each request its newest rows."""
        trimmed, excess = list(requests), []
        for index, request in enumerate(requests):
            if (num_excess := len(request.context.next_tokens) - max_rows) > 0:
                early, late = split_context(request.context, num_excess)
                excess.append(early)
                trimmed[index] = request._replace(context=late)
        self._store(excess, busy)
        return trimmed

    def _store(self, contexts: Sequence[Context], busy: set[int]) -> None:
        if spans := self._place(contexts, 0, busy):
            rows = self._list_rows([contexts[index] for index in spans], [*spans.values()])
            with self.network.backend.working():
                self.network.store_context(rows)

    def _place(self, contexts: Sequence[Context], scratch: int, busy: set[int]) -> dict[int, Span]:
        """By the index of each context that finds room in the cache."""
        append = self.cache.append
        return {
            index: span
            for index, (sequence_id, start, _, tokens, _, _) in enumerate(contexts)
            if (span := append(sequence_id, start, len(tokens), scratch=scratch, busy=busy))
        }

    def _list_rows(self, contexts: Sequence[Context], spans: Sequence[Span]) -> ListedRows:
        features = self.network.backend.take_in(gather([one.states for one in contexts]))
        return ListedRows(features, [t for one in contexts for t in one.next_tokens], [*spans])
