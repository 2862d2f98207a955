"""What each device would hold, from configs alone.

The sizes of working memory are allowances, not measurements.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

import torch

from paradraft.core import gpus
from paradraft.core.deployment import MTP, WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.settings.engine import EngineSettings, Hardware, VllmSettings
from paradraft.drafter import checkpoint
from paradraft.drafter.config import Algorithm, DrafterConfig
from paradraft.drafter.design import Shape, design_config
from paradraft.drafter.language_model import drafter as language_model
from paradraft.drafter.local import count_cache_blocks
from paradraft.drafter.mtp_head import describe_mtp
from paradraft.kernels.backend import BLOCK_SIZE, Backend
from paradraft.kernels.hardware import open_backend
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.models.draft_models import is_draft_model
from paradraft.models.layers import DTYPES
from paradraft.models.merging import format_after_merging
from paradraft.models.shapes import LAYER_TABLE, model_shapes, mtp_shapes
from paradraft.models.sizes import VALUE_BYTES, ModelSize, count_all_weights
from paradraft.models.source import ModelSource
from paradraft.models.tensors import BLOCK_TYPES, EMBEDDING, HEAD
from paradraft.models.weights import choose_format
from paradraft.verifier.native.loading import (
    USUAL_SEQUENCES,
    describe_served,
    plan_cache,
    size_cache,
)
from paradraft.verifier.vllm.options import STATE_CACHE_BYTES, check_model

GIB = 2**30
VLLM_WORKING_BYTES = 5 * GIB  # activations, logits, CUDA graphs and communication
WORKING_BYTES = {"cpu": GIB // 2, "cuda": gpus.WORKING_BYTES}  # of one of our own workers

MOST_TAPS = 8  # whose states lie beside the KV cache. A later drafter may have so many

_SWAP = "Room to swap the drafter"


class Drafter(NamedTuple):
    device: str
    weight_bytes: int
    cache_bytes: int
    feature_width: int  # of the states that it reads for a token
    may_be_swapped: bool = False


@dataclass
class MemoryPlan:
    """Its devices are `cpu` and `cuda:N`."""

    capacities: dict[str, int]
    holdings: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    def hold(self, device: str, what: str, num_bytes: int) -> None:
        if device not in self.capacities:
            raise UserError(
                f"{what} would need {device}, and there are {len(self.capacities) - 1} GPUs."
            )
        self.holdings.setdefault(device, {})[what] = num_bytes

    def left_on(self, device: str) -> int:
        return self.capacities[device] - sum(self.holdings.get(device, {}).values())

    def replicate(self, count: int) -> None:
        """They share the host, and each has GPUs of its own, up to the last that it names."""
        if on_host := sum(self.holdings.get("cpu", {}).values()):
            self.hold("cpu", f"{count - 1} more replica{'s' * (count > 2)}", (count - 1) * on_host)
        numbers = [gpus.gpu_number(device) for device in self.holdings if device != "cpu"]
        if not numbers:
            return
        needed, found = count * (max(numbers) + 1), len(self.capacities) - 1
        self.notes.append(f"Each of the {count} replicas takes as much, on {needed} GPUs in all.")
        if needed > found:
            self.obstacles.append(f"{count} replicas need {needed} GPUs, and there are {found}")

    def check(self) -> None:
        lacks = [(device, -self.left_on(device)) for device in self.holdings]
        too_full = [f"{device} lacks {lack / GIB:.1f} GiB" for device, lack in lacks if lack > 0]
        if reasons := self.obstacles or too_full:
            raise UserError(f"It will not fit: {'; '.join(reasons)}.")


def expect_drafter(
    model: ModelSource, source: str, hardware: Hardware, *, may_be_swapped: bool
) -> Drafter:
    """In place of lookup, the largest that --learn may begin with."""
    if source in WITHOUT_NETWORK:
        shapes = (Shape(algorithm=algorithm) for algorithm in get_args(Algorithm))
        configs = [design_config(shape, model.dimensions) for shape in shapes]
        drafters = [size_network(config, model, hardware) for config in configs]
    elif source == MTP:
        drafters = [_size_mtp_head(model, hardware)]
    elif is_draft_model(source):
        drafters = [_size_draft_model(source, model, hardware)]
    else:
        drafters = [size_network(checkpoint.read_config(source, model), model, hardware)]
    largest = max(drafters, key=lambda drafter: drafter.weight_bytes + drafter.cache_bytes)
    return largest._replace(may_be_swapped=may_be_swapped)


def plan_drafter(plan: MemoryPlan, drafter: Drafter) -> None:
    device = drafter.device
    for what, num_bytes in _list_holdings(drafter).items():
        plan.hold(device, what, num_bytes)


def room_for_drafter(drafter: Drafter, *, is_running: bool) -> int:
    """What a GPU must keep free, beside the drafter if that is already there."""
    sizes = _list_holdings(drafter)
    return sizes[_SWAP] if is_running else sum(sizes.values())


def plan_native(
    plan: MemoryPlan,
    model: ModelSource,
    settings: EngineSettings,
    hardware: Hardware,
    drafter: Drafter | None,
    quantization: str | None = None,
    cache_share: float = 0,
) -> None:
    """After the drafter, which starts first."""
    backend, device = _like_backend(hardware), hardware.device
    config = describe_served(model, settings, backend, quantization)
    if device != "cpu":
        settings = fit_cache(settings, model, backend, plan.left_on(device), cache_share)
    cache = plan_cache(settings, config, backend)
    capacity, length = size_cache(settings, cache)
    num_tokens, num_in_windows = capacity.blocks * BLOCK_SIZE, capacity.window_blocks * BLOCK_SIZE
    plan.hold(device, "The model's weights", count_weight_bytes(model, backend, quantization))
    plan.hold(device, "The model's KV cache", capacity.count_bytes(cache.unit_bytes))
    if drafter and drafter.feature_width:
        plan.hold(device, "Hidden states", num_tokens * VALUE_BYTES * drafter.feature_width)
    plan.hold(device, "The model's working memory", WORKING_BYTES[backend.device.type])
    plan.notes.append(f"The model has {count_all_weights(config):,} weights.")
    plan.notes.append(f"The KV cache holds {num_tokens:,} tokens, {length:,} a sequence.")
    if num_in_windows:
        window = config.cached_window
        plan.notes.append(f"Its sliding layers hold {num_in_windows:,}, and look back {window:,}.")
    if capacity.states:
        plan.notes.append(f"It has {capacity.states} recurrent states, and a sequence needs one.")


def fit_cache(
    settings: EngineSettings, model: ModelSource, backend: Backend, free_bytes: int, share: float
) -> EngineSettings:
    """Gives the KV cache and its states a share of what a GPU has to spare, if that is more."""
    spec = model.served_spec(None, settings.max_model_len)
    cache, units = plan_cache(settings, spec, backend), backend.unit_bytes(spec)
    spare = free_bytes - count_weight_bytes(model, backend) - gpus.WORKING_BYTES
    block_bytes = units.blocks or units.window_blocks or units.states
    state_bytes = BLOCK_SIZE * MOST_TAPS * spec.hidden_size * VALUE_BYTES
    fitting = int(share * spare) // (block_bytes + state_bytes) * block_bytes
    most = (settings.max_num_seqs or USUAL_SEQUENCES["cuda"]) * cache.wanted_bytes
    chosen = max(min(fitting, most), settings.choose_cache_bytes(cache.wanted_bytes))
    return replace(settings, kv_cache_memory_bytes=settings.kv_cache_memory_bytes or chosen)


def plan_vllm(
    plan: MemoryPlan, model: ModelSource, settings: VllmSettings, drafter: Drafter | None
) -> None:
    """After the drafter, which starts first."""
    check_model(model.name)
    size, count = ModelSize(model), settings.tensor_parallel_size
    length = settings.max_model_len or model.dimensions.max_positions
    if model.dimensions.num_heads % count:
        raise UserError(
            f"{count} GPUs cannot share the model's {model.dimensions.num_heads} heads."
        )
    if length > model.dimensions.max_positions:
        raise UserError(f"--max-model-len exceeds the model's {model.dimensions.max_positions}.")
    devices, state_bytes = (
        [f"cuda:{rank}" for rank in range(count)],
        STATE_CACHE_BYTES * bool(drafter and drafter.feature_width),
    )
    if devices[-1] not in plan.capacities:
        raise UserError(
            f"--tensor-parallel-size {count} needs more than {len(plan.capacities) - 1} GPUs."
        )
    cards = [gpus.Gpu(plan.capacities[device], plan.left_on(device)) for device in devices]
    share = settings.gpu_memory_utilization or gpus.share_for_vllm(cards)
    room = int(share * min(card.total_bytes for card in cards)) - VLLM_WORKING_BYTES - state_bytes
    cache_bytes = settings.kv_cache_memory_bytes or max(0, room - size.bytes_on_vllm // count)

    if state_bytes:
        plan.hold(devices[0], "Hidden states", state_bytes)
    for device in devices:
        plan.hold(device, "The model's weights", size.bytes_on_vllm // count)
        plan.hold(device, "The model's KV cache", cache_bytes)
        plan.hold(device, "The model's working memory", VLLM_WORKING_BYTES)
    is_narrow = settings.kv_cache_dtype.startswith(("fp8", "int8"))
    needed = size.kv_bytes(length, count, 1 if is_narrow else VALUE_BYTES)
    plan.notes.append(f"The model has {size.num_weights:,} weights.")
    plan.notes.append(
        f"vLLM takes {share:.0%} of each of its GPUs. "
        f"Its KV cache holds {cache_bytes / needed:.1f} sequences of {length:,} tokens."
    )
    if cache_bytes < needed:
        plan.obstacles.append(
            f"each GPU has {cache_bytes / GIB:.1f} GiB for the KV cache, "
            f"and a sequence of {length:,} tokens needs {needed / GIB:.1f}. "
            "Raise --tensor-parallel-size or lower --max-model-len"
        )


def count_weight_bytes(
    model: ModelSource, backend: Backend, quantization: str | None = None
) -> int:
    sizes, formats, total = model.dimensions, _read_formats(model), 0.0
    for name, shape in model_shapes(model.spec).items():
        if name == LAYER_TABLE:
            total += math.prod(shape) * _stored_bytes(formats(name))
        elif name not in (EMBEDDING, HEAD) and len(shape) == 2:
            held = choose_format(name, formats(name), shape, quantization)
            total += math.prod(shape) * backend.bytes_per_weight(held)
    table = sizes.vocab_size, sizes.hidden_size
    head = choose_format(HEAD, formats(HEAD), table, quantization)
    for_head = backend.bytes_per_head_weight(head, table[1], is_tied=sizes.tied_embeddings)
    return int(total + math.prod(table) * (_stored_bytes(formats(EMBEDDING)) + for_head))


def _read_formats(model: ModelSource) -> Callable[[str], str]:
    """The weights' own, if they are here. A config that names none may hide the widest."""
    name = model.config.get("dtype") or model.config.get("torch_dtype")
    usual, formats = {"bfloat16": "BF16", "float16": "F16"}.get(str(name), "F32"), {}
    with suppress(UserError):
        tensors = model.usual_tensors(may_download=False)
        formats = {name: tensors[name].format for name in tensors if name.endswith(".weight")}
    for name in model.adapter.changes.keys() & formats.keys() if model.adapter else ():
        formats[name] = format_after_merging(formats[name])
    return lambda name: formats.get(name) or formats.get(EMBEDDING, usual)


def _stored_bytes(format: str) -> float:
    """Of a weight."""
    if size := BLOCK_TYPES.get(format):
        return size.num_bytes / size.num_weights
    return DTYPES.get(format, torch.float32).itemsize


def size_network(config: DrafterConfig, model: ModelSource, hardware: Hardware) -> Drafter:
    backend = _like_backend(hardware).quantized()
    stored, counts = _read_formats(model)(EMBEDDING), checkpoint.tensor_shapes(config)
    stored = "BF16" if stored in BLOCK_TYPES else stored
    in_table = _stored_bytes(stored) * math.prod(counts.pop(checkpoint.EMBEDDING))
    num_others = sum(map(math.prod, counts.values()))
    weights = int(in_table + backend.bytes_per_weight(stored) * num_others)
    return _with_cache(weights, config, backend, hardware)


def _size_mtp_head(model: ModelSource, hardware: Hardware) -> Drafter:
    backend, formats = _like_backend(hardware).quantized(), _read_formats(model)
    config, table = describe_mtp(model, may_download=False), model_shapes(model.spec)[EMBEDDING]
    shapes = mtp_shapes(model.spec) | {HEAD: table}
    weights = sum(
        math.prod(one) * backend.bytes_per_weight(formats(n)) for n, one in shapes.items()
    )
    weights += math.prod(table) * _stored_bytes(formats(EMBEDDING))
    return _with_cache(int(weights), config, backend, hardware)


def _with_cache(
    weights: int, config: DrafterConfig, backend: Backend, hardware: Hardware
) -> Drafter:
    cache = count_cache_blocks(config, backend) * backend.unit_bytes(config.decoder).blocks
    return Drafter(hardware.device, weights, cache, config.feature_width)


def _size_draft_model(source: str, model: ModelSource, hardware: Hardware) -> Drafter:
    backend = _like_backend(hardware)
    small, rounding = language_model.prepare(source, model, backend)
    spec = language_model.describe(small, rounding)
    cache = language_model.size_cache(spec, backend).count_bytes(backend.unit_bytes(spec))
    return Drafter(hardware.device, count_weight_bytes(small, backend, rounding), cache, 0)


def _list_holdings(drafter: Drafter) -> dict[str, int]:
    sizes = {
        "The drafter's weights": drafter.weight_bytes,
        "The drafter's KV cache": drafter.cache_bytes,
        "The drafter's working memory": WORKING_BYTES[torch.device(drafter.device).type],
    }
    return sizes | {_SWAP: sum(sizes.values())} if drafter.may_be_swapped else sizes


def _like_backend(hardware: Hardware) -> Backend:
    """Only for its sizes, so a GPU need not exist."""
    if hardware.device == "cpu":
        return open_backend(hardware)
    return TorchBackend(torch.device(hardware.device), torch.bfloat16)
