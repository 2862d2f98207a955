"""A drafter in this process: a network, and the cache of its sequences' context."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace

import torch

from paradraft.drafter.checkpoint import check_fit, read_config
from paradraft.drafter.context_cache import ContextCache
from paradraft.drafter.dspark import DSpark
from paradraft.errors import UserError
from paradraft.model_files import find_model
from paradraft.nn import weights
from paradraft.nn.backend import BLOCK_SIZE, Backend, Span
from paradraft.nn.config import read_model_config
from paradraft.speculation.interface import (
    MAX_DRAFT_TOKENS,
    NO_DRAFT,
    Context,
    Draft,
    DrafterSpec,
    DraftRequest,
)

log = logging.getLogger(__name__)

CACHE_BYTES = 128 * 2**20


class LocalDrafter:
    def __init__(self, source: str, model: str, backend: Backend) -> None:
        config = read_config(find_model(source))
        model_config = read_model_config(find_model(model))
        check_fit(config, model, model_config)

        model_files = weights.WeightFiles(find_model(model, weights=True))
        embedding = weights.read_embedding(model_files, model_config)
        num_blocks = CACHE_BYTES // backend.bytes_per_block(config.decoder)
        self.model = model
        self.model_fingerprint = weights.fingerprint(embedding)
        if config.verifier_fingerprint not in (None, self.model_fingerprint):
            log.warning(
                "The drafter was made for %s, whose weights are not those of %s. "
                "The text will be right, but few drafts may be accepted.",
                config.verifier_name,
                model,
            )
        self.network = DSpark(
            config,
            weights.WeightFiles(find_model(source, weights=True)),
            backend,
            embedding=embedding,
            output_head=weights.read_output_head(model_files, model_config),
            num_blocks=num_blocks,
        )
        max_context = min(config.max_context, num_blocks * BLOCK_SIZE // 2)
        self.cache = ContextCache(num_blocks, max_context)
        self.spec = DrafterSpec(0, config.tap_layers, config.block_size, max_context)
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.cache.clear()
        self.spec = replace(self.spec, epoch=secrets.randbits(64))

    def extend(self, contexts: Sequence[Context]) -> None:
        with self.network.backend.working():
            self._store(contexts, scratch=0)

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        # A shorter block than the trained one would change what its slots see of one another.
        num_slots = max([self.spec.block_size, *(request.num_tokens for request in requests)])
        if num_slots > MAX_DRAFT_TOKENS:
            raise UserError(f"A draft has at most {MAX_DRAFT_TOKENS} tokens.")
        drafts = [NO_DRAFT] * len(requests)
        with self.network.backend.working():
            spans = self._store([request.context for request in requests], scratch=num_slots)
            if not spans:
                return drafts
            blocks = self.network.draft(
                [requests[index].context.next_tokens[-1] for index in spans],
                [_following(span, num_slots) for span in spans.values()],
                [requests[index].sampling for index in spans],
            )
        for index, block in zip(spans, blocks, strict=True):
            length = requests[index].num_tokens
            drafts[index] = Draft(block.tokens[:length], block.confidences[:length])
        return drafts

    def release(self, sequence_id: int) -> None:
        self.cache.release(sequence_id)

    def _store(self, contexts: Sequence[Context], scratch: int) -> dict[int, Span]:
        """Where the contexts went, by their index. One that finds no room is left out."""
        busy = {context.sequence_id for context in contexts}
        if len(busy) < len(contexts):
            raise UserError("A sequence appears twice in one call.")
        spans = {}
        for index, (sequence_id, start, _, tokens) in enumerate(contexts):
            if span := self.cache.append(
                sequence_id, start, len(tokens), scratch=scratch, busy=busy
            ):
                spans[index] = span
        if spans:
            states = torch.cat([contexts[index].states for index in spans])
            self.network.store_context(states, list(spans.values()))
        return spans


def _following(span: Span, num_rows: int) -> Span:
    return Span(span.blocks, span.start + span.num_rows, span.position + span.num_rows, num_rows)
