"""Reading weights from safetensors files, with their shapes checked."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from paradraft.errors import UserError
from paradraft.model_files import weight_paths
from paradraft.nn.config import DecoderConfig


@dataclass(frozen=True)
class Projection:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: Projection  # queries, then keys, then values
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Projection
    mlp_norm: Tensor
    gate: Projection
    up: Projection
    down: Projection


class WeightFiles:
    """A folder's tensors, read one at a time so that loading never holds a model twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for path in weight_paths(folder):
            if not path.is_file():
                raise UserError(f"{folder} lacks {path.name}. Weights must be safetensors.")
            try:
                with safe_open(path, "pt") as file:
                    self._paths.update(dict.fromkeys(file.keys(), path))
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}") from error
        self.unread = set(self._paths)

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise UserError(f"{self._folder} lacks the tensor {name}.")
        with safe_open(self._paths[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        if tensor.shape != shape:
            raise UserError(
                f"{name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        self.unread.discard(name)
        return tensor


def read_layers(files: WeightFiles, config: DecoderConfig, prefix: str) -> Iterator[LayerWeights]:
    for layer in range(config.num_layers):
        yield _read_layer(files, config, f"{prefix}layers.{layer}")


def read_embedding(files: WeightFiles, config: DecoderConfig) -> Tensor:
    return files.read("model.embed_tokens.weight", config.vocab_size, config.hidden_size)


def read_output_head(files: WeightFiles, config: DecoderConfig) -> Tensor:
    if config.tied_embeddings:
        return read_embedding(files, config)
    return files.read("lm_head.weight", config.vocab_size, config.hidden_size)


def read_final_norm(files: WeightFiles, config: DecoderConfig) -> Tensor:
    return files.read("model.norm.weight", config.hidden_size)


def fingerprint(embedding: Tensor) -> str:
    """Tells two workers whether they loaded the same model, from a sample of its embedding."""
    sample = embedding[:: max(1, len(embedding) // 64)].float().contiguous()
    return sha256(sample.numpy().tobytes()).hexdigest()[:16]


def _read_layer(files: WeightFiles, config: DecoderConfig, prefix: str) -> LayerWeights:
    def gain(name: str, width: int) -> Tensor:
        return files.read(f"{prefix}.{name}.weight", width)

    def projection(name: str, num_outputs: int, num_inputs: int) -> Projection:
        weight = files.read(f"{prefix}.{name}.weight", num_outputs, num_inputs)
        if name.partition(".")[2] not in config.biased_projections:
            return Projection(weight)
        return Projection(weight, files.read(f"{prefix}.{name}.bias", num_outputs))

    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    qkv = [
        projection("self_attn.q_proj", config.num_heads * head_dim, hidden),
        projection("self_attn.k_proj", config.num_kv_heads * head_dim, hidden),
        projection("self_attn.v_proj", config.num_kv_heads * head_dim, hidden),
    ]
    biases = [part.bias for part in qkv if part.bias is not None]
    return LayerWeights(
        attention_norm=gain("input_layernorm", hidden),
        qkv=Projection(
            torch.cat([part.weight for part in qkv]), torch.cat(biases) if biases else None
        ),
        query_norm=gain("self_attn.q_norm", head_dim) if config.has_qk_norms else None,
        key_norm=gain("self_attn.k_norm", head_dim) if config.has_qk_norms else None,
        output=projection("self_attn.o_proj", hidden, config.num_heads * head_dim),
        mlp_norm=gain("post_attention_layernorm", hidden),
        gate=projection("mlp.gate_proj", inner, hidden),
        up=projection("mlp.up_proj", inner, hidden),
        down=projection("mlp.down_proj", hidden, inner),
    )
