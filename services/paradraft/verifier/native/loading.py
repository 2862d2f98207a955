"""From a model and the user's settings to an engine."""

import logging

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import EngineSettings
from paradraft.inference.cache_plan import CachePlan
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import BLOCK_SIZE, Backend, Capacity
from paradraft.kernels.cpu.backend import CBackend
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import ModelWeights
from paradraft.verifier.native.engine import NativeEngine

log = logging.getLogger(__name__)

USUAL_SEQUENCES = {"cpu": 64, "cuda": 256}  # in a step
USUAL_ROWS = {"cpu": 384, "cuda": 1024}


def load_engine(
    model: ModelSource, settings: EngineSettings, backend: Backend, quantization: str | None = None
) -> NativeEngine:
    config = describe_served(model, settings, backend, quantization)
    capacity, max_model_len = size_cache(settings, plan_cache(settings, config, backend))
    return NativeEngine(
        LanguageModel(ModelWeights(model, quantization), config, backend, capacity),
        eos_tokens=model.eos_tokens,
        max_model_len=max_model_len,
        max_sequences=settings.max_num_seqs or USUAL_SEQUENCES[backend.device.type],
        max_rows=_choose_max_rows(settings, backend),
        caches_prefixes=settings.enable_prefix_caching,
        gap_seconds=settings.max_token_gap_ms and settings.max_token_gap_ms / 1000,
    )


def describe_served(
    model: ModelSource, settings: EngineSettings, backend: Backend, quantization: str | None
) -> ModelSpec:
    """It refuses a model before its weights download."""
    if (dtype := settings.kv_cache_dtype) != "auto" and not isinstance(backend, CBackend):
        raise UserError(f"--kv-cache-dtype {dtype} needs the C kernels on a CPU, or --engine vllm.")
    return model.served_spec(quantization, settings.max_model_len, dtype)


def plan_cache(settings: EngineSettings, config: ModelSpec, backend: Backend) -> CachePlan:
    if (length := settings.max_model_len or config.max_length) > config.max_length:
        raise UserError(
            f"--max-model-len {length} exceeds the model's limit of {config.max_length}."
        )
    return CachePlan(config, backend, length, _choose_max_rows(settings, backend))


def size_cache(settings: EngineSettings, plan: CachePlan) -> tuple[Capacity, int]:
    """With the longest sequence, which always fits it."""
    budget = settings.choose_cache_bytes(plan.wanted_bytes)
    capacity = plan.divide(budget, may_shorten=not settings.max_model_len)
    if (length := capacity.blocks * BLOCK_SIZE) >= plan.length:
        return capacity, plan.length
    if settings.max_model_len or not length:
        raise UserError(
            f"A sequence of {plan.length} tokens needs a KV cache of {plan.min_bytes} bytes, "
            f"not {budget}. Raise --kv-cache-memory-bytes or lower --max-model-len."
        )
    log.warning("The KV cache limits the context to %d tokens; see --max-model-len.", length)
    return capacity, length


def _choose_max_rows(settings: EngineSettings, backend: Backend) -> int:
    return settings.max_num_batched_tokens or USUAL_ROWS[backend.device.type]
