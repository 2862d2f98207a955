"""Weights as torch's tensors, with their shapes checked on reading."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec
from paradraft.models.tensors import EMBEDDING, HEAD, Stored

Shapes = dict[str, tuple[int, ...]]

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U32": torch.uint32, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}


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


class Weights:
    """Stored tensors in torch, read one at a time so that loading never holds a model twice."""

    def __init__(self, stored: Mapping[str, Stored], owner: str) -> None:
        self.stored, self._owner = stored, owner

    def read_unchecked(self, name: str) -> Tensor:
        if name not in self.stored:
            raise UserError(f"{self._owner} lacks the tensor {name}.")
        stored = self.stored[name]
        if not (dtype := DTYPES.get(stored.format)):
            raise UserError(f"{name} in {self._owner} has the type {stored.format}.")
        data = torch.frombuffer(stored.data, dtype=torch.uint8)
        aligned = data.clone() if data.data_ptr() % dtype.itemsize else data
        return aligned.view(dtype).view(stored.shape)

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.read_unchecked(name)
        if tensor.shape != shape:
            raise UserError(
                f"{name} in {self._owner} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        return tensor


class ModelWeights(Weights):
    def __init__(self, model: ModelSource, *, may_download: bool = True) -> None:
        super().__init__(model.tensors(may_download=may_download), model.name)
        self._sizes = model.dimensions

    def embedding(self) -> Tensor:
        return self._read_table(EMBEDDING, HEAD)

    def output_head(self) -> Tensor:
        """A stored head counts even where the config ties it, as in Transformers."""
        return self._read_table(HEAD, EMBEDDING)

    def is_tied(self) -> bool:
        has_both = EMBEDDING in self.stored and HEAD in self.stored
        return self._sizes.tied_embeddings and (
            not has_both or self.output_head().equal(self.embedding())
        )

    def final_norm(self) -> Tensor:
        return self.read("model.norm.weight", self._sizes.hidden_size)

    def layers(self, spec: ModelSpec) -> Iterator[LayerWeights]:
        shapes = layer_shapes(spec, spec.hidden_size)
        for layer in range(spec.num_layers):
            yield assemble_layer(
                {name: self.read(f"model.layers.{layer}.{name}", *shapes[name]) for name in shapes}
            )

    def _read_table(self, name: str, twin: str) -> Tensor:
        name = twin if self._sizes.tied_embeddings and name not in self.stored else name
        return self.read(name, self._sizes.vocab_size, self._sizes.hidden_size)


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """The file appears whole or not at all. A folder takes one writer at a time."""
    staging = path.parent / ".unfinished"  # also holds the library's own temporary files
    try:
        staging.mkdir(exist_ok=True)
        save_file(tensors, staging / path.name, metadata)
        (staging / path.name).replace(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot write {path}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)  # with whatever a killed writer left


def is_finite(tensor: Tensor) -> bool:
    """Without a copy of it."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def layer_shapes(config: ModelSpec, attention_width: int) -> Shapes:
    """The tensors of one layer, whose attention reads rows of `attention_width`."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    projections = {
        "self_attn.q_proj": (config.num_heads * head_dim, attention_width),
        "self_attn.k_proj": (config.num_kv_heads * head_dim, attention_width),
        "self_attn.v_proj": (config.num_kv_heads * head_dim, attention_width),
        "self_attn.o_proj": (hidden, config.num_heads * head_dim),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    gains = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config.has_qk_norms:
        gains |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    shapes: Shapes = {f"{name}.weight": (width,) for name, width in gains.items()}
    for name, shape in projections.items():
        shapes[f"{name}.weight"] = shape
        if name.partition(".")[2] in config.biased_projections:
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


def assemble_layer(tensors: Mapping[str, Tensor], prefix: str = "") -> LayerWeights:
    """From tensors that `layer_shapes` names, after `prefix`."""

    def projection(name: str) -> Projection:
        return Projection(tensors[f"{prefix}{name}.weight"], tensors.get(f"{prefix}{name}.bias"))

    qkv = [projection(f"self_attn.{part}_proj") for part in "qkv"]
    biases = [part.bias for part in qkv if part.bias is not None]
    return LayerWeights(
        attention_norm=tensors[f"{prefix}input_layernorm.weight"],
        qkv=Projection(
            torch.cat([part.weight for part in qkv]), torch.cat(biases) if biases else None
        ),
        query_norm=tensors.get(f"{prefix}self_attn.q_norm.weight"),
        key_norm=tensors.get(f"{prefix}self_attn.k_norm.weight"),
        output=projection("self_attn.o_proj"),
        mlp_norm=tensors[f"{prefix}post_attention_layernorm.weight"],
        gate=projection("mlp.gate_proj"),
        up=projection("mlp.up_proj"),
        down=projection("mlp.down_proj"),
    )
