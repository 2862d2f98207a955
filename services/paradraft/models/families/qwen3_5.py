"""Qwen3.5 and the releases with its model type: three layers in four are recurrent.

The others gate their attention, and turn a quarter of each head. So does its MTP head.
"""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import FULL, LINEAR, read_layer_types, require, whole_number
from paradraft.models.families import llama
from paradraft.models.rope import PARTIAL
from paradraft.models.spec import ModelSpec, Recurrent

DEFAULTS = {
    **{"head_dim": 256, "num_key_value_heads": 4, PARTIAL: 0.25, "attn_output_gate": True},
    **{"layer_types": None, "full_attention_interval": 4, "output_gate_type": None},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"mtp_num_hidden_layers": 0, "mtp_use_dedicated_embeddings": False},
    "cycles_key_heads": False,  # a GGUF's do
}


def describe(config: Json) -> ModelSpec:
    require(config, "attn_output_gate", True)
    require(config, "output_gate_type", None, "silu", "swish")
    spec = llama.describe(config, PARTIAL)
    gated = replace(spec.layers[0], mixer=replace(spec.attentions[0], has_gate=True))
    by_type = {FULL: gated, LINEAR: replace(gated, mixer=_read_recurrent(config))}
    layer_types = read_layer_types(config, LINEAR, config["full_attention_interval"])
    has_mtp = config["mtp_num_hidden_layers"] == 1 and not config["mtp_use_dedicated_embeddings"]
    return replace(
        spec,
        layers=tuple(by_type[kind] for kind in layer_types),
        has_qk_norms=True,
        mtp_layer=gated if has_mtp else None,
    )


def _read_recurrent(config: Json) -> Recurrent:
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = [whole_number(config[f"linear_{key}"]) for key in keys]
    num_key_heads, num_value_heads, key_dim, value_dim, kernel_size = sizes
    if not all(sizes) or num_value_heads % num_key_heads:
        raise ValueError("its recurrent layers need positive sizes, and whole groups of heads")
    return Recurrent(
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        kernel_size=kernel_size,
        cycles_key_heads=bool(config["cycles_key_heads"]),
    )
