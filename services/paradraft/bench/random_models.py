"""A verifier and its drafters with random weights, made on the device and never stored."""

from typing import Any

import torch
from torch import Tensor

from paradraft.drafter.checkpoint import Checkpoint, tensor_shapes
from paradraft.drafter.config import EAGLE_FAMILY, Algorithm, DrafterConfig, Origin
from paradraft.drafter.local import LocalDrafter
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend, Capacity
from paradraft.models.families import describe_model
from paradraft.models.huggingface import HuggingFaceModel
from paradraft.models.tensors import Fingerprint, PlacedTensors
from paradraft.models.weights import ModelWeights

QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
}
# As the published drafters for that model are.
NUM_DRAFTS = 7
EAGLE_VOCAB_SIZE = 32_000  # the block drafters have the whole vocabulary
_NUM_LAYERS = {"eagle3": 1, "peagle": 4, "dflash": 5, "dspark": 5}
_DSPARK = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}


class RandomModel(HuggingFaceModel):
    """A config without any files."""

    def __init__(self, shape: dict[str, Any]) -> None:
        self.name, self.config = "random", shape

    def tensors(self, *, may_download: bool = True) -> PlacedTensors:
        return PlacedTensors({})


class _RandomWeights(ModelWeights):
    def __init__(self, shape: dict[str, Any], device: torch.device) -> None:
        super().__init__(RandomModel(shape))
        self._device = device

    def read_packed(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, device=self._device, dtype=torch.bfloat16)
        return 1 + 0.1 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5


def verifier(shape: dict[str, Any], backend: Backend, num_blocks: int) -> LanguageModel:
    weights = _RandomWeights(shape, backend.device)
    return LanguageModel(weights, describe_model(shape), backend, Capacity(num_blocks))


def drafter_config(shape: dict[str, Any], algorithm: Algorithm) -> DrafterConfig:
    is_eagle = algorithm in EAGLE_FAMILY
    last, num_taps = shape["num_hidden_layers"] - 1, 3 if is_eagle else 5
    heads: dict[str, Any] = _DSPARK if algorithm == "dspark" else {}
    vocab_size = shape["vocab_size"]
    return DrafterConfig(
        algorithm=algorithm,
        layers=shape | {"num_hidden_layers": _NUM_LAYERS[algorithm]},
        origin=Origin(),
        tap_layers=tuple(sorted({last * (tap + 1) // num_taps for tap in range(num_taps)})),
        num_drafts=NUM_DRAFTS,
        draft_vocab_size=min(EAGLE_VOCAB_SIZE, vocab_size) if is_eagle else vocab_size,
        mask_token=0,
        **heads,
    )


def drafter(shape: dict[str, Any], algorithm: Algorithm, backend: Backend) -> Checkpoint:
    config, files = drafter_config(shape, algorithm), _RandomWeights(shape, backend.device)
    tensors = {name: files.read(name, *size) for name, size in tensor_shapes(config).items()}
    token_ids = torch.arange(config.draft_vocab_size)
    return Checkpoint(config, tensors, frozenset(), token_ids, Fingerprint("", ""))


def local_drafter(shape: dict[str, Any], algorithm: Algorithm, backend: Backend) -> LocalDrafter:
    return LocalDrafter(drafter(shape, algorithm, backend), RandomModel(shape), backend)
