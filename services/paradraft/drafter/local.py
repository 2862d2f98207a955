"""A drafter in this process: a network, and the cache of its sequences' context."""

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from paradraft.core.generation import LARGEST_USUAL_BATCH, MAX_DRAFT_TOKENS
from paradraft.core.sampling import Sampling
from paradraft.drafter.algorithms import NETWORKS
from paradraft.drafter.algorithms.network import NewRows
from paradraft.drafter.calls import check_lengths, list_sequences
from paradraft.drafter.checkpoint import Checkpoint, read_checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.context_cache import ContextCache
from paradraft.drafter.sampler import DraftSampler
from paradraft.kernels.backend import BLOCK_SIZE, Backend, blocks_for
from paradraft.models.source import ModelSource
from paradraft.speculation.interface import (
    NO_DRAFT,
    STATE_DTYPE,
    Context,
    Draft,
    DrafterSpec,
    DraftRequest,
)
from paradraft.speculation.sources.context_sync import MAX_EXTEND_BYTES

log = logging.getLogger(__name__)

# The cache holds this many full contexts, if they fit these bytes. Memory is taken as it is used.
CACHED_SEQUENCES = 128
MAX_CACHE_BYTES = {"cpu": 2**30, "cuda": 8 * 2**30}
SPARE_BLOCKS = 3  # a sequence's, for rows that have left the window and for scratch


def count_cache_blocks(config: DrafterConfig, backend: Backend) -> int:
    return min(
        CACHED_SEQUENCES * (blocks_for(config.max_context) + SPARE_BLOCKS),
        MAX_CACHE_BYTES[backend.device.type] // backend.bytes_per_block(config.decoder),
    )


class LocalDrafter:
    is_available, num_misses, pass_seconds, reading_seconds = True, 0, 0.0, 0.0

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
        checkpoint = read_checkpoint(source, model) if isinstance(source, str) else source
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
        if backend.device.type == "cuda":
            self._warm_up()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.cache.clear()
        self.spec = replace(self.spec, epoch=secrets.randbits(64))

    def extend(self, contexts: Sequence[Context]) -> None:
        _, rows = self._place(contexts, scratch=0)
        if rows:
            with self.network.backend.working():
                self.network.store_context(rows)

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        began = time.perf_counter()
        check_lengths(requests)
        num_drafts = max([1, *(request.num_tokens for request in requests)])
        contexts = [request.context for request in requests]
        placed, rows = self._place(contexts, self.network.num_scratch_rows(num_drafts))
        drafts = [NO_DRAFT] * len(requests)
        if not rows:
            return drafts
        sampler = DraftSampler([requests[i] for i in placed], self.network.backend, self._token_ids)
        with self.network.backend.working():
            made = self.network.draft(rows, sampler, num_drafts)
        for index, draft in zip(placed, made, strict=True):
            drafts[index] = draft
        self.pass_seconds = time.perf_counter() - began
        return drafts

    def release(self, sequence_id: int) -> None:
        self.cache.release(sequence_id)

    def _warm_up(self) -> None:
        """Compiling and capturing would take many deadlines. And vLLM takes what memory is left."""
        row = torch.ones(1, len(self.config.tap_layers), self.config.state_width, dtype=STATE_DTYPE)
        num_rows = min(MAX_EXTEND_BYTES // row.nbytes, self.spec.max_context)
        self.extend([Context(0, 0, row.expand(num_rows, -1, -1), [0] * num_rows)])
        for sampling in (Sampling(), Sampling(temperature=1, top_p=0.9)):
            for batch in (1, LARGEST_USUAL_BATCH):
                contexts = [Context(sequence_id, 0, row, [0]) for sequence_id in range(batch)]
                requests = [DraftRequest(one, self.spec.block_size, sampling) for one in contexts]
                LocalDrafter.draft(self, requests)  # a subclass is not ready yet

    def _place(self, contexts: Sequence[Context], scratch: int) -> tuple[list[int], NewRows | None]:
        """The indices of the contexts that found room in the cache, and their rows."""
        busy = list_sequences(contexts)
        placed, spans, next_tokens = [], [], list[int]()
        for index, (sequence_id, start, _, tokens, *_) in enumerate(contexts):
            if span := self.cache.append(
                sequence_id, start, len(tokens), scratch=scratch, busy=busy
            ):
                placed.append(index)
                spans.append(span)
                next_tokens += tokens
        if not placed:
            return [], None
        backend = self.network.backend
        states = torch.cat([contexts[index].states for index in placed])
        features = states.flatten(1).to(backend.device, backend.dtype)
        return placed, NewRows(features, next_tokens, spans)
