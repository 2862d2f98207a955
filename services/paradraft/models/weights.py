"""Weights in safetensors files, with their shapes checked on reading."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.dimensions import Dimensions, read_dimensions
from paradraft.models.hub import weight_paths
from paradraft.models.spec import ModelSpec

Shapes = dict[str, tuple[int, ...]]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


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


def _as_language_model(name: str) -> str:
    """A multimodal model's tensors, named as if it had nothing else."""
    return name.replace("language_model.", "")


class WeightFiles:
    """A folder's tensors, read one at a time so that loading never holds a model twice."""

    def __init__(self, folder: Path, rename: Callable[[str], str] = _as_language_model) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        for path in weight_paths(folder):
            if not path.is_file():
                raise UserError(f"{folder} lacks {path.name}. Weights must be safetensors.")
            try:
                with safe_open(path, "pt") as file:
                    stored_names = file.keys()
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}") from error
            self._places |= {rename(name): (path, name) for name in stored_names}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read_unchecked(self, name: str) -> Tensor:
        if name not in self:
            raise UserError(f"{self._folder} lacks the tensor {name}.")
        path, stored_name = self._places[name]
        with safe_open(path, "pt") as file:
            return file.get_tensor(stored_name)

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.read_unchecked(name)
        if tensor.shape != shape:
            raise UserError(
                f"{name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        return tensor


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


def read_layers(files: WeightFiles, config: ModelSpec) -> Iterator[LayerWeights]:
    shapes = layer_shapes(config, config.hidden_size)
    for layer in range(config.num_layers):
        yield assemble_layer(
            {name: files.read(f"model.layers.{layer}.{name}", *shapes[name]) for name in shapes}
        )


def read_embedding(files: WeightFiles, config: ModelSpec | Dimensions) -> Tensor:
    name = _HEAD if config.tied_embeddings and _EMBEDDING not in files else _EMBEDDING
    return files.read(name, config.vocab_size, config.hidden_size)


def read_output_head(files: WeightFiles, config: ModelSpec | Dimensions) -> Tensor:
    """A stored head counts even where the config ties it, as in Transformers."""
    name = _EMBEDDING if config.tied_embeddings and _HEAD not in files else _HEAD
    return files.read(name, config.vocab_size, config.hidden_size)


def read_final_norm(files: WeightFiles, config: ModelSpec | Dimensions) -> Tensor:
    return files.read("model.norm.weight", config.hidden_size)


def is_finite(tensor: Tensor) -> bool:
    """Without a copy of it."""
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


class Fingerprint(NamedTuple):
    """Hashes of samples of a model's weights. Stored files hold them, so neither may change."""

    embedding: str
    layers: str  # tells a fine-tune from its base, with which it may share the embedding

    def fits(self, embedding: str | None, layers: str | None) -> bool:
        """A part that was not recorded fits any."""
        return (embedding or self.embedding, layers or self.layers) == self


def fingerprint(files: WeightFiles, config: ModelSpec | Dimensions) -> Fingerprint:
    embedding, of_layers = read_embedding(files, config), sha256()
    sample = embedding[:: max(1, len(embedding) // 64)].cpu().float().contiguous()
    for layer in (config.num_layers // 2, config.num_layers - 1):
        for name in sorted(files):
            if name.startswith(f"model.layers.{layer}.") and name.endswith((".weight", ".bias")):
                of_layers.update(files.read_unchecked(name)[:8].float().numpy().tobytes())
    digests = sha256(sample.numpy().tobytes()), of_layers
    return Fingerprint(*(digest.hexdigest()[:16] for digest in digests))


def read_fingerprint(folder: Path) -> Fingerprint:
    return fingerprint(WeightFiles(folder), read_dimensions(folder))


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
