"""Reading a drafter's folder, checked against its verifier, and writing one."""

import json
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import Json, read_json, try_to_lock
from paradraft.drafter.config import DFlash2Sizes, DrafterConfig
from paradraft.drafter.formats import describe_config, parse_config, specforge
from paradraft.drafter.pickled import read_pickled
from paradraft.models import weights
from paradraft.models.draft_models import is_untrainable
from paradraft.models.gguf.finding import is_gguf
from paradraft.models.hub import (
    BUNDLED,
    MASK_EMBEDDING_FILE,
    PICKLED_FILE,
    find_drafter,
    weight_paths,
)
from paradraft.models.layers import LayerWeights, assemble_layer
from paradraft.models.safetensors import Safetensors
from paradraft.models.shapes import Shapes, layer_shapes
from paradraft.models.source import ModelSource
from paradraft.models.spec import Dimensions
from paradraft.models.tensors import Fingerprint, Stored
from paradraft.models.weights import ModelWeights, Weights, save_tensors

log = logging.getLogger(__name__)

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
LOCK_FILE, GGUF_FILE = ".lock", "drafter.gguf"
_TRAINING_AIDS = {"t2d", "verifier_norm.weight", "verifier_lm_head.weight"}


@dataclass(frozen=True)
class Checkpoint:
    config: DrafterConfig
    tensors: dict[str, Tensor]  # all that the network needs, by their Speculators names
    borrowed: frozenset[str]  # those of them that are the verifier's
    token_ids: Tensor  # the verifier's id of each output
    model_fingerprint: Fingerprint

    def layer(self, depth: int) -> LayerWeights:
        spec = self.config.decoder
        return assemble_layer(
            spec, spec.layers[depth], lambda n: self.tensors[f"layers.{depth}.{n}"]
        )


def read_config(source: str, model: ModelSource) -> DrafterConfig:
    """Downloads no weights, except a GGUF's."""
    if is_untrainable(source):
        raise UserError(
            f"The drafter {source} is a language model or part of one. It is served as it is, "
            "and cannot be trained or exported."
        )
    stored, model_config = read_stored_config(source), model.dimensions
    config = parse_config(stored, source, model_config, lambda: specforge.usual_mask_token(model))
    _check_fit(config, model.name, model_config)
    return config


def read_stored_config(source: str) -> Json:
    if _is_gguf(source):
        return _read_gguf(source)[0]
    folder = find_drafter(source)
    if (folder / MASK_EMBEDDING_FILE).exists():
        raise UserError(
            f"The drafter {source} needs {MASK_EMBEDDING_FILE}, which is not supported."
        )
    return read_json(folder / "config.json")


def read_checkpoint(source: str, model: ModelSource) -> Checkpoint:
    config = read_config(source, model)
    tensors = _read_tensors(config, source)
    token_ids = _take_token_ids(config, tensors)
    if config.rotates_neighbours:
        _part_neighbours(tensors, config.decoder.head_dim)

    model_weights = ModelWeights(model)
    borrowed = frozenset({EMBEDDING, HEAD} - tensors.keys())
    if EMBEDDING in borrowed:
        tensors[EMBEDDING] = model_weights.embedding()
    if HEAD in borrowed:
        tensors[HEAD] = model_weights.output_head(token_ids)
    if not config.origin.is_of(model):
        log.warning(
            "The drafter was made for %s, whose weights are not those of %s. "
            "The text will be right, but few drafts may be accepted.",
            config.origin.name,
            model.name,
        )
    return Checkpoint(config, tensors, borrowed, token_ids, model.fingerprint)


def write_checkpoint(
    folder: Path,
    config: DrafterConfig,
    tensors: dict[str, Tensor],
    token_ids: Tensor,
    described: Json | None = None,
) -> None:
    """As `described`, or in the usual format. config.json is last, and marks a whole one."""
    described = described or describe_config(config, name_dtype(tensors))
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    every_token, token_ids = torch.arange(config.decoder.vocab_size), token_ids.cpu()
    if not token_ids.equal(every_token):
        stored["d2t"] = token_ids - every_token[: len(token_ids)]
        stored["t2d"] = torch.isin(every_token, token_ids)
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / "model.safetensors", stored, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(described, indent=2, sort_keys=True) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors sets 0600


def name_dtype(tensors: dict[str, Tensor]) -> str:
    return str(tensors["fc.weight"].dtype).removeprefix("torch.")


@contextmanager
def claiming(folder: Path) -> Iterator[None]:
    """Makes it, and keeps other writers out. The system frees the lock of one that is killed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOCK_FILE).open("a") as file:
        if not try_to_lock(file.fileno(), num_tries=1):  # a later one might lock a deleted file
            raise UserError(f"Another run is writing to {folder}. Choose another --out.")
        try:
            yield
        finally:
            (folder / LOCK_FILE).unlink(missing_ok=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def refuse_to_overwrite(folder: Path) -> None:
    if any((folder / name).exists() for name in ("model.safetensors", "config.json", GGUF_FILE)):
        raise UserError(f"{folder} already holds a model. Choose another --out.")


def made_for(config: DrafterConfig, model: ModelSource) -> DrafterConfig:
    """The config, naming `model` as its verifier."""
    path = Path(model.name)
    embedding, layers = (None, None) if model.is_converted else model.fingerprint
    origin = config.origin._replace(
        # A link to a part of a split file must keep its name.
        name=str(path.resolve() if path.is_dir() else path.absolute())
        if path.exists()
        else model.name,
        architectures=tuple(model.config.get("architectures") or ()),
        fingerprint=embedding,
        layers_fingerprint=layers,
        norms_fingerprint=model.norms_fingerprint,
    )
    return replace(config, origin=origin)


def _check_fit(config: DrafterConfig, model: str, model_config: Dimensions) -> None:
    mismatches = [
        f"its {name} is {ours}, and the model's is {theirs}"
        for name, ours, theirs in [
            ("hidden size", config.state_width, model_config.hidden_size),
            ("vocabulary size", config.decoder.vocab_size, model_config.vocab_size),
            ("verifier's number of layers", config.origin.num_layers, model_config.num_layers),
        ]
        if ours not in (theirs, None)
    ]
    if config.tap_layers[-1] > model_config.num_layers:
        mismatches.append(f"it reads layer {config.tap_layers[-1]} of {model_config.num_layers}")
    if mismatches:
        raise UserError(
            f"The drafter was made for {config.origin.name or 'another model'} and does not fit "
            f"{model}: {'; '.join(mismatches)}. "
            "Make one with `paradraft train`, or use --drafter lookup."
        )


def _read_tensors(config: DrafterConfig, source: str) -> dict[str, Tensor]:
    files, shapes = _open_weights(source), tensor_shapes(config)
    if unknown := set(files) - shapes.keys() - _TRAINING_AIDS:
        raise UserError(f"The drafter {source} is not supported: it has the tensor {min(unknown)}.")
    optional = {EMBEDDING, HEAD} if config.state_width == config.decoder.hidden_size else set()
    if config.draft_vocab_size == config.decoder.vocab_size:
        optional.add("d2t")
    needed = [name for name in shapes if name in files or name not in optional]
    tensors = {name: Weights(files, source).read(name, *shapes[name]) for name in needed}
    for name, tensor in tensors.items():
        if name != "d2t" and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise UserError(
                f"The drafter {source} has quantised weights, which are not supported: "
                f"{name} is {tensor.dtype}."
            )
        if not weights.is_finite(tensor):
            raise UserError(f"The drafter {source} is corrupt: {name} has a NaN or an infinity.")
    return tensors


def _is_gguf(source: str) -> bool:
    return source != BUNDLED and is_gguf(source)


def _read_gguf(source: str) -> tuple[Json, Mapping[str, Stored]]:
    from paradraft.drafter.gguf_files import read_drafter  # a GPU's machine may lack the package

    return read_drafter(source)


def _open_weights(source: str) -> Mapping[str, Stored]:
    if _is_gguf(source):
        return _read_gguf(source)[1]
    folder = find_drafter(source, weights=True)
    if not (missing := [path.name for path in weight_paths(folder) if not path.is_file()]):
        return Safetensors(folder, _standard_name)
    if not (folder / PICKLED_FILE).is_file():
        raise UserError(f"{folder} lacks {missing[0]}, and has no {PICKLED_FILE} either.")
    return {_standard_name(name): one for name, one in read_pickled(folder / PICKLED_FILE).items()}


def _standard_name(name: str) -> str:
    name = name.removeprefix("logit_head.")  # where SpecForge's early DSpark keeps its heads
    return name.replace("midlayer.", "layers.0.").replace("_codebook.weight", "_codebook")


def _take_token_ids(config: DrafterConfig, tensors: dict[str, Tensor]) -> Tensor:
    token_ids = torch.arange(config.draft_vocab_size)
    if "d2t" in tensors:
        token_ids += tensors.pop("d2t").long()  # offsets, not ids
    if token_ids.min() < 0 or token_ids.max() >= config.decoder.vocab_size:
        raise UserError("The drafter's d2t points outside the vocabulary.")
    if len(token_ids.unique()) < len(token_ids):
        raise UserError("The drafter's d2t gives a token twice.")
    return token_ids


def _part_neighbours(tensors: dict[str, Tensor], head_dim: int) -> None:
    """Puts each head's even channels first, in queries and keys alike, which keeps the scores."""
    for name, tensor in tensors.items():
        if re.search(r"self_attn\.[qk]_(proj|norm)\.", name):
            pairs = tensor.unflatten(0, (-1, head_dim // 2, 2))
            tensors[name] = pairs.transpose(1, 2).flatten(0, 2)


def tensor_shapes(config: DrafterConfig) -> Shapes:
    decoder, num_outputs, rank = config.decoder, config.draft_vocab_size, config.markov_rank
    hidden = decoder.hidden_size
    shapes: Shapes = {
        EMBEDDING: (decoder.vocab_size, hidden),
        HEAD: (num_outputs, hidden),
        "d2t": (num_outputs,),
        "fc.weight": (hidden, config.feature_width),
        "layers.0.hidden_norm.weight" if config.is_eagle else "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    for layer in range(decoder.num_layers):
        within = layer_shapes(decoder, decoder.layers[layer], config.attention_width(layer))
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in within.items()}
    if config.norm_before_fc:
        shapes["input_norm.weight"] = (config.feature_width,)
    for tap in range(len(config.tap_layers) if config.fc_norm else 0):
        shapes[f"fc_norm.{tap}.weight"] = (config.state_width,)
    if config.algorithm == "peagle":
        shapes["mask_hidden"] = (1, 1, config.feature_width)
    if rank:
        shapes["markov_head.markov_w1.weight"] = (decoder.vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (num_outputs, rank)
    if config.enable_confidence_head:
        num_inputs = hidden + rank * config.confidence_head_with_markov
        shapes |= {
            "confidence_head.proj.weight": (1, num_inputs),
            "confidence_head.proj.bias": (1,),
        }
    return shapes | (_dflash2_shapes(config.dflash2, decoder) if config.dflash2 else {})


def _dflash2_shapes(sizes: DFlash2Sizes, decoder: Dimensions) -> Shapes:
    hidden, rank = decoder.hidden_size, sizes.selector_rank
    shapes: Shapes = {
        "candidate_selector.predecessor_codebook": (decoder.vocab_size, rank),
        "candidate_selector.successor_codebook": (decoder.vocab_size, rank),
        "candidate_selector.hidden_projection.weight": (rank, hidden),
    }
    num_coefficients = 2 * sizes.conv_kernel_size * hidden // sizes.conv_group_size
    for layer, part in product(range(decoder.num_layers), ("attention_conv", "mlp_conv")):
        shapes[f"layers.{layer}.{part}.base_kernel"] = (2, sizes.conv_kernel_size, hidden)
        shapes[f"layers.{layer}.{part}.kernel_projection.weight"] = (num_coefficients, hidden)
    return shapes
