"""From a model and the user's settings to an engine."""

import logging

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import (
    EngineSettings,
)
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import BLOCK_SIZE, Backend, blocks_for
from paradraft.models.source import ModelSource
from paradraft.models.weights import ModelWeights
from paradraft.verifier.native.engine import NativeEngine

log = logging.getLogger(__name__)

USUAL_SEQUENCES = {"cpu": 64, "cuda": 256}  # in a step
USUAL_ROWS = {"cpu": 384, "cuda": 1024}


def load_engine(
    model: ModelSource, settings: EngineSettings, backend: Backend, quantization: str | None = None
) -> NativeEngine:
    config = model.served_spec(quantization)  # refuses a model before its weights download
    num_blocks, max_model_len = size_cache(
        settings, config.rope.max_positions, backend.bytes_per_block(config)
    )
    return NativeEngine(
        LanguageModel(ModelWeights(model, quantization), config, backend, num_blocks),
        eos_tokens=model.eos_tokens,
        max_model_len=max_model_len,
        max_sequences=settings.max_num_seqs or USUAL_SEQUENCES[backend.device.type],
        max_rows=settings.max_num_batched_tokens or USUAL_ROWS[backend.device.type],
        caches_prefixes=settings.enable_prefix_caching,
        keeps_steps_short=not settings.max_num_batched_tokens,
    )


def size_cache(
    settings: EngineSettings, max_positions: int, bytes_per_block: int
) -> tuple[int, int]:
    """The number of blocks, and the longest sequence, which always fits them."""
    length = settings.max_model_len or max_positions
    if length > max_positions:
        raise UserError(f"--max-model-len {length} exceeds the model's limit of {max_positions}.")
    needed = blocks_for(length) * bytes_per_block
    budget = settings.choose_cache_bytes(needed)
    num_blocks = budget // bytes_per_block
    if needed <= budget:
        return num_blocks, length
    if settings.max_model_len or not num_blocks:
        raise UserError(
            f"A sequence of {length} tokens needs a KV cache of {needed} bytes, not {budget}. "
            "Raise --kv-cache-memory-bytes or lower --max-model-len."
        )
    length = num_blocks * BLOCK_SIZE
    log.warning("The KV cache limits the context to %d tokens; see --max-model-len.", length)
    return num_blocks, length
