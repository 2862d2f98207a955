"""What each device would hold. The sizes of working memory are allowances, not measurements."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paradraft.drafter import checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.local import count_cache_blocks
from paradraft.errors import UserError
from paradraft.gpus import Gpu, share_for_vllm
from paradraft.model_files import find_model
from paradraft.nn.backend import BLOCK_SIZE
from paradraft.nn.config import read_model_config
from paradraft.nn.torch_backend import TorchBackend
from paradraft.plan.sizes import VALUE_BYTES, ModelSize
from paradraft.verifier.native.loading import EngineSettings, size_cache
from paradraft.verifier.vllm.loading import VllmSettings
from paradraft.verifier.vllm.options import STATE_CACHE_BYTES

GIB = 2**30
VLLM_WORKING_BYTES = 5 * GIB  # activations, logits, CUDA graphs and communication
WORKING_BYTES = {"cpu": GIB // 2, "cuda": 2 * GIB}  # of one of our own workers


class Drafter(NamedTuple):
    config: DrafterConfig
    device: str


@dataclass
class Budget:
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

    def check(self) -> None:
        lacks = [(device, -self.left_on(device)) for device in self.holdings]
        too_full = [f"{device} lacks {lack / GIB:.1f} GiB" for device, lack in lacks if lack > 0]
        if reasons := self.obstacles or too_full:
            raise UserError(f"It will not fit: {'; '.join(reasons)}.")


def plan_drafter(budget: Budget, drafter: Drafter) -> None:
    config, device = drafter
    backend = _like_backend(device)
    num_weights = sum(map(math.prod, checkpoint.tensor_shapes(config).values()))
    cache_bytes = count_cache_blocks(config, backend) * backend.bytes_per_block(config.decoder)
    budget.hold(device, "The drafter's weights", VALUE_BYTES * num_weights)
    budget.hold(device, "The drafter's KV cache", cache_bytes)
    budget.hold(device, "The drafter's working memory", WORKING_BYTES[backend.device.type])


def plan_native(
    budget: Budget, model: str, settings: EngineSettings, device: str, drafter: Drafter | None
) -> None:
    folder, backend = find_model(model), _like_backend(device)
    config, size = read_model_config(folder), ModelSize(folder)
    block_bytes = backend.bytes_per_block(config)
    num_blocks, length = size_cache(settings, config.rope.max_positions, block_bytes)
    budget.hold(device, "The model's weights", size.weight_bytes)
    budget.hold(device, "The model's KV cache", num_blocks * block_bytes)
    if drafter:
        row_bytes = VALUE_BYTES * drafter.config.feature_width
        budget.hold(device, "Hidden states", num_blocks * BLOCK_SIZE * row_bytes)
    budget.hold(device, "The model's working memory", WORKING_BYTES[backend.device.type])
    budget.notes.append(
        f"The KV cache holds {num_blocks * BLOCK_SIZE:,} tokens, {length:,} a sequence."
    )


def plan_vllm(budget: Budget, model: str, settings: VllmSettings, drafter: Drafter | None) -> None:
    """After the drafter, which starts first."""
    size, count = ModelSize(find_model(model)), settings.tensor_parallel_size
    length = settings.max_model_len or size.outline.max_positions
    if size.outline.num_heads % count:
        raise UserError(f"{count} GPUs cannot share the model's {size.outline.num_heads} heads.")
    if length > size.outline.max_positions:
        raise UserError(f"--max-model-len exceeds the model's {size.outline.max_positions}.")
    devices, state_bytes = (
        [f"cuda:{rank}" for rank in range(count)],
        STATE_CACHE_BYTES * bool(drafter),
    )
    if devices[-1] not in budget.capacities:
        raise UserError(
            f"--tensor-parallel-size {count} needs more than {len(budget.capacities) - 1} GPUs."
        )
    gpus = [Gpu(budget.capacities[device], budget.left_on(device)) for device in devices]
    share = settings.gpu_memory_utilization or share_for_vllm(gpus)
    room = int(share * min(gpu.total_bytes for gpu in gpus)) - VLLM_WORKING_BYTES - state_bytes
    cache_bytes = settings.kv_cache_memory_bytes or max(0, room - size.weight_bytes // count)

    if drafter:
        budget.hold(devices[0], "Hidden states", state_bytes)
    for device in devices:
        budget.hold(device, "The model's weights", size.weight_bytes // count)
        budget.hold(device, "The model's KV cache", cache_bytes)
        budget.hold(device, "The model's working memory", VLLM_WORKING_BYTES)
    needed = size.kv_bytes(length, count)
    budget.notes.append(
        f"vLLM takes {share:.0%} of each of its GPUs. "
        f"Its KV cache holds {cache_bytes / needed:.1f} sequences of {length:,} tokens."
    )
    if cache_bytes < needed:
        budget.obstacles.append(
            f"each GPU has {cache_bytes / GIB:.1f} GiB for the KV cache, "
            f"and a sequence of {length:,} tokens needs {needed / GIB:.1f}. "
            "Raise --tensor-parallel-size or lower --max-model-len"
        )


def _like_backend(device: str) -> TorchBackend:
    """Only for its sizes, so the device need not exist."""
    return TorchBackend(torch.device(device), torch.float32 if device == "cpu" else torch.bfloat16)
