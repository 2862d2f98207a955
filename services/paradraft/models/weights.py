"""Weights as torch's tensors, with their shapes checked on reading."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.blocks import Blocks, round_to_blocks
from paradraft.models.layers import DTYPES, LayerWeights, Weight, assemble_layer, format_of
from paradraft.models.merging import merge
from paradraft.models.shapes import FINAL_NORM, layer_shapes
from paradraft.models.sizes import share_in_use
from paradraft.models.source import ModelSource
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.models.tensors import BLOCK_TYPES, EMBEDDING, HEAD, Stored

# Half as much again as is usual, over a matrix's norm. With F16, only tiny weights differ.
ROUNDING_ERRORS = {
    **{"F16": 1e-5, "Q8_0": 0.012, "Q6_K": 0.03},
    **dict.fromkeys(("Q5_K", "Q5_1", "Q5_0"), 0.07),
    **dict.fromkeys(("Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"), 0.14),
}
# llama.cpp rounds neither, and a rounded router would choose other experts.
_ROUTERS = ("mlp.gate.weight", "mlp.shared_expert_gate.weight")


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
        super().__init__(model.usual_tensors(), model.name)
        self._sizes, self._quantization = model.dimensions, quantization
        self._changes = model.adapter.changes if model.adapter else {}
        self.layer_bytes = 0.0  # that one row reads, of the layers given so far

    def read_packed(self, name: str, *shape: int) -> Weight:
        """Tied tables stand in for each other, but an adapter changes only the one it names."""
        twin = {EMBEDDING: HEAD, HEAD: EMBEDDING}.get(name, name)
        is_tied = self._sizes.tied_embeddings and name not in self.stored
        weight = super().read_packed(twin if is_tied else name, *shape)
        return merge(weight, self._changes[name]) if name in self._changes else weight

    def embedding(self) -> Tensor:
        return _for_drafting(self.packed_embedding())

    def output_head(self, token_ids: Tensor | None = None) -> Tensor:
        head = self._read_table(HEAD)
        return _for_drafting(head if token_ids is None else head.index_select(0, token_ids))

    def packed_embedding(self) -> Weight:
        return self._read_table(EMBEDDING)

    def packed_head(self) -> Weight:
        """A stored head counts even where the config ties it, as in Transformers."""
        return self._round(HEAD, self._read_table(HEAD))

    def head_format(self) -> str:
        return format_of(self._read_table(HEAD))

    def is_tied(self) -> bool:
        tables = {EMBEDDING, HEAD}
        has_both = tables <= self.stored.keys() or not tables.isdisjoint(self._changes)
        return self._sizes.tied_embeddings and (
            not has_both or self.output_head().equal(self.embedding())
        )

    def final_norm(self) -> Tensor:
        return cast(Tensor, self.prepare(FINAL_NORM, self._sizes.hidden_size))

    def prepare(self, name: str, *shape: int) -> Weight:
        """As the kernels take it: a norm's whole gain, or a matrix after any rounding."""
        weight = self._round(name, self.read_packed(name, *shape))
        is_gain = "norm" in name and "linear_attn" not in name
        offset = self._sizes.gain_offset
        return weight.to(torch.float32) + offset if is_gain and offset else weight

    def layers(self, spec: ModelSpec) -> Iterator[LayerWeights]:
        for depth, layer in enumerate(spec.layers):
            yield self.layer(spec, layer, f"model.layers.{depth}.")

    def layer(self, spec: ModelSpec, layer: LayerSpec, prefix: str) -> LayerWeights:
        shapes = layer_shapes(spec, layer)

        def read(name: str) -> Weight:
            weight = self.prepare(f"{prefix}{name}", *shapes[name])
            if len(weight.shape) == 2:
                self.layer_bytes += share_in_use(name, layer) * weight.nbytes
            return weight

        return assemble_layer(spec, layer, read)

    def _read_table(self, name: str) -> Weight:
        return self.read_packed(name, self._sizes.vocab_size, self._sizes.hidden_size)

    def _round(self, name: str, weight: Weight) -> Weight:
        stored = format_of(weight)
        held = choose_format(name, stored, weight.shape, self._quantization)
        return weight if held == stored else round_to_blocks(cast(Tensor, weight), held)


def is_copy(copy: Tensor, rows: Tensor, rounded_to: str = "") -> bool:
    """Whether they are the same weights, or differ only as rounding to that format explains."""
    if copy.shape != rows.shape or rounded_to not in ROUNDING_ERRORS:
        return rows.to(copy.dtype).equal(copy)
    return bool(rows.to(copy.dtype).dist(copy) <= ROUNDING_ERRORS[rounded_to] * rows.norm())


def choose_format(name: str, stored: str, shape: tuple[int, ...], quantization: str | None) -> str:
    """What --quantization makes of a tensor. The head keeps 8 bits, since it suffers most."""
    if quantization and stored in BLOCK_TYPES:
        raise UserError(f"--quantization would round weights again that are {stored}. Drop it.")
    if not quantization or len(shape) != 2 or shape[1] % BLOCK_TYPES["Q8_0"].num_weights:
        return stored
    return stored if name.endswith(_ROUTERS) else "Q8_0" if name == HEAD else quantization.upper()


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
