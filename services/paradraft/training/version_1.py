"""Opens the training state of version 1, which release 0.1.0 saved."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint, read_config, tensor_shapes
from paradraft.drafter.config import DrafterConfig
from paradraft.models import open_model
from paradraft.models.source import ModelSource
from paradraft.models.spec import Dimensions
from paradraft.models.weights import ModelWeights
from paradraft.speculation.interface import usual_taps
from paradraft.training.algorithms.dspark import TABLE

BUNDLED_OUTLINE = Path(__file__).with_name("version_1_bundled")


def outline_bundled(model: ModelSource) -> Checkpoint:
    """That release's bundled drafter, without the weights that a saved run has of its own."""
    config = read_config(str(BUNDLED_OUTLINE), model)
    token_ids = load_file(BUNDLED_OUTLINE / "vocabulary.safetensors")["token_ids"].long()
    is_its_own = model.fingerprint.embedding == config.origin.fingerprint
    head = ModelWeights(model if is_its_own else open_model(DEFAULT_MODEL)).output_head()
    frozen = {EMBEDDING: ModelWeights(model).embedding(), HEAD: head[token_ids]}
    tensors = dict.fromkeys(tensor_shapes(config), torch.zeros(())) | frozen
    return Checkpoint(config, tensors, frozenset([EMBEDDING]), token_ids, model.fingerprint)


def infer_design(design: DrafterConfig, verifier: Dimensions, path: Path) -> DrafterConfig:
    """It did not record its design."""
    with safe_open(path, "pt") as file:
        names = file.keys()
        mlps = [file.get_slice(name) for name in names if name.endswith("up_proj.weight")]
        sizes = {
            "num_hidden_layers": len(mlps),
            "layer_types": design.layers["layer_types"][:1] * len(mlps),
            "intermediate_size": mlps[0].get_shape()[0],
            "num_key_value_heads": verifier.num_kv_heads,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        }
    taps = usual_taps(verifier.num_layers, count=4)
    return replace(design, layers=design.layers | sizes, tap_layers=taps)


def convert_tensors(stored: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """It trained the whole Markov table. That is now frozen, beside rows that start at zero."""
    kept = {name: tensor for name, tensor in stored.items() if not name.startswith(f"{TABLE}:")}
    return kept | {name: fresh[name] for name in fresh if name.startswith("markov_rows.")}
