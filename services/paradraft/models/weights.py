"""Weights as torch's tensors, with their shapes checked on reading."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.blocks import Blocks, round_to_blocks
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec, layer_shapes
from paradraft.models.tensors import BLOCK_TYPES, EMBEDDING, HEAD, Stored

Weight = Tensor | Blocks

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U32": torch.uint32, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
# Half as much again as is usual, over a matrix's norm. With F16, only tiny weights differ.
ROUNDING_ERRORS = {
    **{"F16": 1e-5, "Q8_0": 0.012, "Q6_K": 0.03},
    **dict.fromkeys(("Q5_K", "Q5_1", "Q5_0"), 0.07),
    **dict.fromkeys(("Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"), 0.14),
}
_FORMATS = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    qkv: tuple[Projection, ...]  # queries, then keys, then values, joined where their formats allow
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Projection
    mlp_norm: Tensor
    gate: Projection
    up: Projection
    down: Projection

    @property
    def matrix_bytes(self) -> int:
        projections = *self.qkv, self.output, self.gate, self.up, self.down
        return sum(projection.weight.nbytes for projection in projections)


class Weights:
    """Stored tensors in torch, read one at a time so that loading never holds a model twice."""

    def __init__(self, stored: Mapping[str, Stored], owner: str) -> None:
        self.stored, self._owner = stored, owner

    def read_packed(self, name: str, *shape: int) -> Weight:
        if name not in self.stored:
            raise UserError(f"{self._owner} lacks the tensor {name}.")
        stored = self.stored[name]
        if stored.format not in DTYPES | BLOCK_TYPES:
            raise UserError(f"{name} in {self._owner} has the type {stored.format}.")
        if stored.shape != shape:
            raise UserError(
                f"{name} in {self._owner} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        data = torch.frombuffer(stored.data, dtype=torch.uint8)
        if stored.format in BLOCK_TYPES:
            return Blocks(stored.format, data.view(shape[0], -1))
        dtype = DTYPES[stored.format]
        aligned = data.clone() if data.data_ptr() % dtype.itemsize else data
        return aligned.view(dtype).view(shape)

    def read(self, name: str, *shape: int) -> Tensor:
        return _for_drafting(self.read_packed(name, *shape))


class ModelWeights(Weights):
    def __init__(self, model: ModelSource, quantization: str | None = None) -> None:
        super().__init__(model.tensors(), model.name)
        self._sizes, self._quantization = model.dimensions, quantization

    def embedding(self) -> Tensor:
        return _for_drafting(self.packed_embedding())

    def output_head(self, token_ids: Tensor | None = None) -> Tensor:
        head = self._read_table(HEAD, EMBEDDING)
        return _for_drafting(head if token_ids is None else head.index_select(0, token_ids))

    def packed_embedding(self) -> Weight:
        return self._read_table(EMBEDDING, HEAD)

    def packed_head(self) -> Weight:
        """A stored head counts even where the config ties it, as in Transformers."""
        return self._round(self._read_table(HEAD, EMBEDDING), is_head=True)

    def head_format(self) -> str:
        return format_of(self._read_table(HEAD, EMBEDDING))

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
                {
                    name: self._round(self.read_packed(f"model.layers.{layer}.{name}", *shape))
                    for name, shape in shapes.items()
                }
            )

    def _read_table(self, name: str, twin: str) -> Weight:
        name = twin if self._sizes.tied_embeddings and name not in self.stored else name
        return self.read_packed(name, self._sizes.vocab_size, self._sizes.hidden_size)

    def _round(self, weight: Weight, *, is_head: bool = False) -> Weight:
        stored = format_of(weight)
        held = choose_format(stored, weight.shape, self._quantization, is_head=is_head)
        return weight if held == stored else round_to_blocks(cast(Tensor, weight), held)


def is_copy(copy: Tensor, rows: Tensor, rounded_to: str = "") -> bool:
    """Whether they are the same weights, or differ only as rounding to that format explains."""
    if copy.shape != rows.shape or rounded_to not in ROUNDING_ERRORS:
        return rows.to(copy.dtype).equal(copy)
    return bool(rows.to(copy.dtype).dist(copy) <= ROUNDING_ERRORS[rounded_to] * rows.norm())


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, Blocks) else _FORMATS[weight.dtype]


def choose_format(
    stored: str, shape: tuple[int, ...], quantization: str | None, *, is_head: bool = False
) -> str:
    """What --quantization makes of a tensor. The head keeps 8 bits, since it suffers most."""
    if quantization and stored in BLOCK_TYPES:
        raise UserError(f"--quantization would round weights again that are {stored}. Drop it.")
    if not quantization or len(shape) != 2 or shape[1] % BLOCK_TYPES["Q8_0"].num_weights:
        return stored
    return "Q8_0" if is_head else quantization.upper()


def _for_drafting(weight: Weight) -> Tensor:
    """Drafters and their training only guess, so 16 bits are enough."""
    return weight.to(torch.bfloat16) if isinstance(weight, Blocks) else weight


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


def assemble_layer(tensors: Mapping[str, Weight], prefix: str = "") -> LayerWeights:
    """From tensors that `layer_shapes` names, after `prefix`."""

    def vector(name: str) -> Tensor:
        return cast(Tensor, tensors.get(f"{prefix}{name}"))

    def projection(name: str) -> Projection:
        return Projection(tensors[f"{prefix}{name}.weight"], vector(f"{name}.bias"))

    qkv = (projection(f"self_attn.{part}_proj") for part in "qkv")
    return LayerWeights(
        attention_norm=vector("input_layernorm.weight"),
        qkv=tuple(join([*run]) for _, run in groupby(qkv, lambda part: format_of(part.weight))),
        query_norm=vector("self_attn.q_norm.weight"),
        key_norm=vector("self_attn.k_norm.weight"),
        output=projection("self_attn.o_proj"),
        mlp_norm=vector("post_attention_layernorm.weight"),
        gate=projection("mlp.gate_proj"),
        up=projection("mlp.up_proj"),
        down=projection("mlp.down_proj"),
    )


def join(parts: Sequence[Projection]) -> Projection:
    """Their outputs end to end. Unless all are blocks of one format, the weights are widened."""
    weights = [part.weight for part in parts]
    biases = [part.bias for part in parts if part.bias is not None]
    bias, formats = torch.cat(biases) if biases else None, {*map(format_of, weights)}
    if len(formats) > 1:
        return Projection(torch.cat([weight.to(torch.float32) for weight in weights]), bias)
    rows = torch.cat([one.rows if isinstance(one, Blocks) else one for one in weights])
    return Projection(Blocks(formats.pop(), rows) if isinstance(weights[0], Blocks) else rows, bias)
