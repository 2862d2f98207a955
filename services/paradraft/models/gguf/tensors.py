"""A GGUF's tensors under Transformers' names, and with its order of rows."""

from collections.abc import Mapping

import numpy as np

from paradraft.core.errors import UserError
from paradraft.models.bundles import GATE_AND_UP, QKV, Bundles, list_layers, of_experts, unbundle
from paradraft.models.gguf.config import ROPE_TENSORS
from paradraft.models.shapes import (
    FINAL_NORM,
    LAYER_NORM,
    LAYER_PROJECTION,
    LAYER_TABLE,
    MLP_PARTS,
    model_shapes,
)
from paradraft.models.spec import LayerSpec, ModelSpec, Recurrent
from paradraft.models.tensors import EMBEDDING, HEAD, Place, PlacedTensors, Stored

# llama.cpp rotates neighbours in these, and has moved the rows of queries and keys to suit.
_PAIRED = ("llama", "smollm3", "mistral3")
_OUTSIDE_LAYERS = {
    **{"token_embd": EMBEDDING, "output": HEAD, "output_norm": FINAL_NORM},
    **{"per_layer_token_embd": LAYER_TABLE, "per_layer_model_proj": LAYER_PROJECTION},
    "per_layer_proj_norm": LAYER_NORM,
}
# Each has a weight, and may have a bias.
_MODULES = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}{end}": f"mlp.{part}_proj" for part in MLP_PARTS for end in ("", "_shexp")},
    **{"attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj"},
    **{"ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    **{f"post_ffw_norm{end}": f"post_feedforward_layernorm{end}" for end in ("", "_1", "_2")},
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_attention_norm": "post_attention_layernorm",
    **{"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection"},
    "post_norm": "post_per_layer_input_norm",
    **{"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm"},
    "ssm_out": "linear_attn.out_proj",
}
_OTHERS = {
    **{"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"},
    **{"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"},
    "layer_output_scale.weight": "layer_scalar",
}
_RECURRENT_INPUTS = {
    **{"attn_qkv": ["qkv"], "attn_gate": ["z"], "attn_qkv_gate": ["qkv", "z"]},
    **{"ssm_beta": ["b"], "ssm_alpha": ["a"], "ssm_beta_alpha": ["b", "a"]},
}
_OF_MTP = {
    **{"eh_proj": "fc", "shared_head_norm": "norm"},
    **{"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"},
}


class GgufTensors(PlacedTensors):
    """They must be just those that the keys imply, since any other might change the logits."""

    def __init__(
        self, places: Mapping[str, Place], spec: ModelSpec, architecture: str, owner: str
    ) -> None:
        bundles = _list_bundles(spec, architecture)
        super().__init__(unbundle(places, bundles, spec, owner))
        self._paired_head_dim = spec.head_dim if architecture in _PAIRED else None
        for name in model_shapes(spec):
            if name not in self:
                theirs = next(key for key, parts in bundles.items() if name in parts)
                raise UserError(f"{owner} lacks the tensor {theirs}.")
        claimed = {name for name, parts in bundles.items() if all(one in self for one in parts)}
        unclaimed = places.keys() - claimed - {*ROPE_TENSORS}
        if unknown := [name for name in unclaimed if not _is_unused(name, spec)]:
            raise UserError(f"{owner} has the tensor {min(unknown)}, which is not supported.")

    def __getitem__(self, name: str) -> Stored:
        stored, head_dim = super().__getitem__(name), self._paired_head_dim
        if name.endswith(".A_log"):  # the file holds the rates themselves
            rates = np.frombuffer(stored.data, "f4")
            return stored._replace(data=np.log(-rates).view(np.uint8).data)
        if not (head_dim and (".q_proj." in name or ".k_proj." in name)):
            return stored
        shape = stored.shape[0] // head_dim, head_dim // 2, 2, -1
        pairs = np.frombuffer(stored.data, np.uint8).reshape(shape)
        return stored._replace(data=pairs.swapaxes(1, 2).flatten().data)


def _list_bundles(spec: ModelSpec, architecture: str) -> Bundles:
    bundles = {f"{theirs}.weight": [ours] for theirs, ours in _OUTSIDE_LAYERS.items()}
    for depth, (prefix, layer) in enumerate(list_layers(spec)):
        for theirs, parts in _within_layer(spec, layer, architecture).items():
            bundles[f"blk.{depth}.{theirs}"] = [f"{prefix}{part}" for part in parts]
    for theirs, ours in _OF_MTP.items():
        bundles[f"blk.{spec.num_layers}.nextn.{theirs}.weight"] = [f"mtp.{ours}.weight"]
    return bundles


def _within_layer(spec: ModelSpec, layer: LayerSpec, architecture: str) -> Bundles:
    before_mlp = "pre_feedforward_layernorm" if spec.has_post_norms else "post_attention_layernorm"
    bundles = {
        f"{theirs}.{kind}": [f"{ours}.{kind}"]
        for theirs, ours in (_MODULES | {"ffn_norm": before_mlp}).items()
        for kind in ("weight", "bias")
    }
    bundles |= {theirs: [ours] for theirs, ours in _OTHERS.items()}
    bundles |= {"attn_qkv.weight": QKV, "attn_qkv.bias": [n.replace("weight", "bias") for n in QKV]}
    if architecture == "phi3":
        bundles["ffn_up.weight"] = GATE_AND_UP
    if isinstance(layer.mixer, Recurrent):
        for theirs, parts in _RECURRENT_INPUTS.items():
            bundles[f"{theirs}.weight"] = [f"linear_attn.in_proj_{one}.weight" for one in parts]
    for part in MLP_PARTS if layer.experts else ():
        bundles[f"ffn_{part}_exps.weight"] = of_experts(layer, part)
        for number, name in enumerate(of_experts(layer, part)):  # as early files have them
            bundles[f"ffn_{part}.{number}.weight"] = [name]
    if layer.experts:
        bundles["ffn_gate_up_exps.weight"] = of_experts(layer, "gate", "up")
    return bundles


def _is_unused(name: str, spec: ModelSpec) -> bool:
    """Published files keep the keys and values of layers that read another's."""
    match name.split("."):
        case ["blk", depth, "attn_k" | "attn_v" | "attn_k_norm", _] if depth.isdecimal():
            layers = spec.layers[int(depth) :][:1]
            return any(getattr(layer.mixer, "source", None) is not None for layer in layers)
    return False
