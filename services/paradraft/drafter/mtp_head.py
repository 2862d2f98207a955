"""A model's own head for multi-token prediction, read as an EAGLE drafter's checkpoint is."""

from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint
from paradraft.drafter.config import DrafterConfig, Origin
from paradraft.models.draft_models import has_mtp_head
from paradraft.models.layers import LayerWeights
from paradraft.models.shapes import MTP_LAYER, mtp_shapes
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import ModelWeights

NUM_DRAFTS = 4
_NAMES = {
    **{"fc": "fc", "norm": "norm", "attention_norm": "layers.0.input_layernorm"},
    "layers.0.input_layernorm": "pre_fc_norm_embedding",
    "layers.0.hidden_norm": "pre_fc_norm_hidden",
}


@dataclass(frozen=True, kw_only=True)
class MtpConfig(DrafterConfig):
    stack: ModelSpec

    def __post_init__(self) -> None:
        """The model's config has been checked."""

    @property
    def kind(self) -> str:
        return "mtp"

    @property
    def decoder(self) -> ModelSpec:
        return self.stack


@dataclass(frozen=True)
class MtpCheckpoint(Checkpoint):
    """Its matrices stay as the model's file holds them, which may be in blocks."""

    weights: ModelWeights

    def layer(self, depth: int) -> LayerWeights:
        stack = self.config.decoder
        return self.weights.layer(stack, stack.layers[depth], MTP_LAYER)


def describe_mtp(model: ModelSource, *, may_download: bool = True) -> MtpConfig:
    spec = model.served_spec(None)
    if not (spec.mtp_layer and has_mtp_head(model, may_download=may_download)):
        raise UserError(f"--drafter mtp needs an MTP head among the weights of {model.name}.")
    return MtpConfig(
        stack=replace(spec, num_layers=1, layers=(spec.mtp_layer,)),
        algorithm="eagle3",
        layers={},
        origin=Origin(),
        tap_layers=(spec.num_layers,),
        num_drafts=NUM_DRAFTS,
        draft_vocab_size=spec.vocab_size,
        norm_before_fc=True,
        norm_output=True,
    )


def read_mtp(model: ModelSource) -> Checkpoint:
    config, weights, shapes = describe_mtp(model), ModelWeights(model), mtp_shapes(model.spec)
    tensors = {EMBEDDING: weights.packed_embedding(), HEAD: weights.packed_head()}
    tensors["input_norm.weight"] = weights.final_norm()
    for ours, theirs in _NAMES.items():
        name = f"mtp.{theirs}.weight"
        tensors[f"{ours}.weight"] = weights.prepare(name, *shapes[name])
    borrowed, token_ids = frozenset([EMBEDDING, HEAD]), torch.arange(config.draft_vocab_size)
    own = cast(dict[str, Tensor], tensors)
    return MtpCheckpoint(config, own, borrowed, token_ids, model.fingerprint, weights)
