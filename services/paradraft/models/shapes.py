"""The tensors that a spec implies, by their usual names in Transformers."""

from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec, Recurrent
from paradraft.models.tensors import EMBEDDING, HEAD

Shapes = dict[str, tuple[int, ...]]

FINAL_NORM = "model.norm.weight"
LAYER_TABLE = "model.embed_tokens_per_layer.weight"
LAYER_PROJECTION = "model.per_layer_model_projection.weight"
LAYER_NORM = "model.per_layer_projection_norm.weight"
MTP_LAYER = "mtp.layers.0."
MLP_PARTS = ("gate", "up", "down")


def model_shapes(spec: ModelSpec) -> Shapes:
    tables = [EMBEDDING] if spec.tied_embeddings else [EMBEDDING, HEAD]
    shapes: Shapes = dict.fromkeys(tables, (spec.vocab_size, spec.hidden_size))
    if width := spec.num_layers * spec.layer_input_width:
        shapes[LAYER_TABLE] = spec.vocab_size, width
        shapes |= {
            LAYER_PROJECTION: (width, spec.hidden_size),
            LAYER_NORM: (spec.layer_input_width,),
        }
    for depth, layer in enumerate(spec.layers):
        shapes |= within(f"model.layers.{depth}.", layer_shapes(spec, layer))
    return shapes | {FINAL_NORM: (spec.hidden_size,)}


def mtp_shapes(spec: ModelSpec) -> Shapes:
    if not spec.mtp_layer:
        return {}
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return {
        "mtp.fc.weight": (spec.hidden_size, 2 * spec.hidden_size),
        **{f"mtp.{name}.weight": (spec.hidden_size,) for name in norms},
        **within(MTP_LAYER, layer_shapes(spec, spec.mtp_layer)),
    }


def layer_shapes(spec: ModelSpec, layer: LayerSpec, input_width: int = 0) -> Shapes:
    """Its attention may read rows of another width than the stream's."""
    hidden, norms = spec.hidden_size, ["input_layernorm", "post_attention_layernorm"]
    if isinstance(layer.mixer, Attention):
        shapes = within("self_attn.", _attention_shapes(spec, layer.mixer, input_width or hidden))
    else:
        shapes = within("linear_attn.", _recurrent_shapes(layer.mixer, hidden))
    if layer.mlp_width:
        shapes |= within("mlp.", _add_biases(spec, _mlp_shapes(layer.mlp_width, hidden)))
    if layer.experts:
        shapes |= _expert_shapes(layer.experts, hidden)
    if spec.has_post_norms:
        norms += "pre_feedforward_layernorm", "post_feedforward_layernorm"
    if spec.layer_input_width:
        shapes["per_layer_input_gate.weight"] = spec.layer_input_width, hidden
        shapes["per_layer_projection.weight"] = hidden, spec.layer_input_width
        norms.append("post_per_layer_input_norm")
    if spec.scales_layers:
        shapes["layer_scalar"] = (1,)
    return {f"{name}.weight": (hidden,) for name in norms} | shapes


def within(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}{name}": shape for name, shape in shapes.items()}


def _attention_shapes(spec: ModelSpec, attention: Attention, input_width: int) -> Shapes:
    width = attention.num_heads * attention.head_dim
    shapes: Shapes = {"q_proj.weight": ((1 + attention.has_gate) * width, input_width)}
    own = "" if attention.source is not None else "kv" if attention.has_values else "k"
    for part in own:
        shapes[f"{part}_proj.weight"] = attention.num_kv_heads * attention.head_dim, input_width
    shapes = _add_biases(spec, shapes | {"o_proj.weight": (spec.hidden_size, width)})
    normed = f"q{own[:1]}" if spec.has_qk_norms else ""
    return {f"{part}_norm.weight": (attention.head_dim,) for part in normed} | shapes


def _recurrent_shapes(recurrent: Recurrent, hidden: int) -> Shapes:
    num_heads = recurrent.num_value_heads
    return {
        "in_proj_qkv.weight": (recurrent.num_channels, hidden),
        "in_proj_z.weight": (recurrent.value_width, hidden),
        "in_proj_b.weight": (num_heads, hidden),
        "in_proj_a.weight": (num_heads, hidden),
        "conv1d.weight": (recurrent.num_channels, 1, recurrent.kernel_size),
        "A_log": (num_heads,),
        "dt_bias": (num_heads,),
        "norm.weight": (recurrent.value_dim,),
        "out_proj.weight": (hidden, recurrent.value_width),
    }


def _expert_shapes(experts: Experts, hidden: int) -> Shapes:
    shapes: Shapes = {"mlp.gate.weight": (experts.count, hidden)}
    for number in range(experts.count):
        shapes |= within(f"mlp.experts.{number}.", _mlp_shapes(experts.width, hidden))
    if experts.gates_mlp:
        shapes["mlp.shared_expert_gate.weight"] = 1, hidden
    if experts.has_own_norms:
        shapes |= {"router.scale": (hidden,), "router.per_expert_scale": (experts.count,)}
        for side, number in (("post", 1), ("pre", 2), ("post", 2)):
            shapes[f"{side}_feedforward_layernorm_{number}.weight"] = (hidden,)
    return shapes


def _mlp_shapes(width: int, hidden: int) -> Shapes:
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{part}_proj.weight": shape for part, shape in zip(MLP_PARTS, shapes, strict=True)}


def _add_biases(spec: ModelSpec, shapes: Shapes) -> Shapes:
    biased = (name for name in sorted(spec.biased_projections) if f"{name}.weight" in shapes)
    return shapes | {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in biased}
