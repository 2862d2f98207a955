"""llama.cpp's architectures: their keys beyond Llama's, and what those leave unsaid."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from paradraft.core.files import Json
from paradraft.models.configs import FULL, LINEAR, SLIDING
from paradraft.models.rope import QUERY_GROWTH

_LAYERS_OF_GEMMA_3_27B = 62


class Architecture(NamedTuple):
    model_type: str
    keys: Mapping[str, str] = {}  # with Transformers' names, or others that `finish` takes
    finish: Callable[[Json, Collection[str]], None] = lambda config, tensors: None


def _finish_llama(config: Json, _: Collection[str]) -> None:
    if config.get("num_experts"):
        config["model_type"] = "mixtral"


def _finish_mistral3(config: Json, _: Collection[str]) -> None:
    rope = config["rope_parameters"]
    rope |= {QUERY_GROWTH: config.pop("growth", 0), "mscale": 1}
    rope["mscale_all_dim"] = config.pop("log_multiplier", 0)


def _finish_phi3(config: Json, _: Collection[str]) -> None:
    rope, trained = config["rope_parameters"], "original_max_position_embeddings"
    rope["attention_factor"] = config.pop("magnitude", None)
    config[trained] = rope.get(trained, config["max_position_embeddings"])
    if "long_factor" in rope:
        rope["rope_type"] = "longrope"


def _finish_gemma3(config: Json, _: Collection[str]) -> None:
    """No key has the scale of the scores. llama.cpp tells the one exception by its depth too."""
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_GEMMA_3_27B
    narrow = config["hidden_size"] / config["num_attention_heads"]
    config["query_pre_attn_scalar"] = narrow if is_27b else config["head_dim"]
    config["rope_parameters"] = {FULL: config["rope_parameters"]}
    if "sliding_window" not in config:
        config["sliding_window_pattern"] = 1


def _finish_gemma4(config: Json, tensors: Collection[str]) -> None:
    slides, heads = config.pop("slides"), config["num_key_value_heads"]
    heads = heads if isinstance(heads, list) else [heads] * len(slides)
    head_dims = config["head_dim"], config.pop("sliding_head_dim")
    config["layer_types"] = [SLIDING if one else FULL for one in slides]
    config["per_layer_config"] = {
        str(depth): {"head_dim": head_dims[one], "num_key_value_heads": heads[depth]}
        for depth, one in enumerate(slides)
    }
    config["head_dim"], config["num_key_value_heads"] = head_dims[True], heads[0]
    config["attention_k_eq_v"] = f"blk.{slides.index(False)}.attn_v.weight" not in tensors
    sliding = {"rope_theta": config.pop("sliding_theta", 1e4), "rope_dim": config.pop("turned", 0)}
    config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: sliding}
    if isinstance(widths := config["intermediate_size"], list):
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] > widths[0]}
    config["vocab_size_per_layer_input"] = config["vocab_size"]
    config["enable_moe_block"] = bool(config.get("num_experts"))


def _finish_qwen3_moe(config: Json, _: Collection[str]) -> None:
    config["norm_topk_prob"] = True  # which llama.cpp takes for granted


def _finish_qwen3_5(config: Json, _: Collection[str]) -> None:
    config["num_hidden_layers"] -= config.get("mtp_num_hidden_layers", 0)
    config["linear_value_head_dim"] = config.pop("value_width") // config["linear_num_value_heads"]
    config["cycles_key_heads"] = True
    if recurrent := config.pop("recurrent", [])[: config["num_hidden_layers"]]:
        config["layer_types"] = [LINEAR if one else FULL for one in recurrent]


_OF_MIXTRAL = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_OF_EXPERTS = _OF_MIXTRAL | {"expert_feed_forward_length": "moe_intermediate_size"}
_OF_WINDOW = {"attention.sliding_window": "sliding_window"}
_OF_GEMMA = _OF_WINDOW | {"final_logit_softcapping": "final_logit_softcapping"}
_OF_GEMMA_4 = {
    **_OF_GEMMA,
    **_OF_EXPERTS,
    "expert_used_count": "top_k_experts",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.sliding_window_pattern": "slides",
    "attention.key_length_swa": "sliding_head_dim",
    "rope.freq_base_swa": "sliding_theta",
    "rope.dimension_count_swa": "turned",
}
_OF_MISTRAL_3 = {
    "attention.temperature_scale": "growth",
    "rope.scaling.yarn_log_multiplier": "log_multiplier",
}
_OF_QWEN_3_5 = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": "value_width",
    "attention.recurrent_layers": "recurrent",
    "full_attention_interval": "full_attention_interval",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "rope.dimension_sections": "sections_for_images",
}
_OF_SHARED_EXPERT = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}

ARCHITECTURES = {
    "llama": Architecture("llama", _OF_MIXTRAL, _finish_llama),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _OF_EXPERTS, _finish_qwen3_moe),
    "qwen35": Architecture("qwen3_5", _OF_QWEN_3_5, _finish_qwen3_5),
    "qwen35moe": Architecture(
        "qwen3_5_moe", _OF_QWEN_3_5 | _OF_EXPERTS | _OF_SHARED_EXPERT, _finish_qwen3_5
    ),
    "smollm3": Architecture("smollm3", {"attention.rope_pattern": "no_rope_layers"}),
    "mistral3": Architecture("ministral3", _OF_MISTRAL_3, _finish_mistral3),
    "phi3": Architecture(
        "phi3", _OF_WINDOW | {"rope.scaling.attn_factor": "magnitude"}, _finish_phi3
    ),
    "gemma3": Architecture(
        "gemma3", _OF_GEMMA | {"rope.freq_base_swa": "rope_local_base_freq"}, _finish_gemma3
    ),
    "gemma4": Architecture("gemma4", _OF_GEMMA_4, _finish_gemma4),
}
