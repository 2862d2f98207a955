"""A tiny model of each family, with every trait that it can have."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import TINY, randomize_gains_and_biases, save_byte_tokenizer, save_tiny_model

ROOT = Path(__file__).parents[2]
LLAMA_CPP = ROOT / ".venv/llama.cpp"  # its source, which `make test` fetches
WINDOW, TRAINED = 37, 64  # texts in the tests are longer than both
S, F, L = "sliding_attention", "full_attention", "linear_attention"

_NO_PAD = {"pad_token_id": None}
_LONGROPE = {
    **_NO_PAD,
    **{"hidden_size": 96, "head_dim": 16, "original_max_position_embeddings": TRAINED},
    "rope_parameters": {
        **{"rope_type": "longrope", "rope_theta": 1000.0, "partial_rotary_factor": 0.75},
        **{"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.5, 2, 3, 5, 8, 13]},
    },
}
_MINISTRAL_3 = _NO_PAD | {
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 1000.0, "factor": 8.0, "llama_4_scaling_beta": 0.3},
        **{"original_max_position_embeddings": TRAINED, "mscale": 1.0, "mscale_all_dim": 1.0},
    }
}
_GEMMA_3 = {
    **{"sliding_window": WINDOW, "num_hidden_layers": 7, "query_pre_attn_scalar": 10},
    "rope_parameters": {
        F: {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        S: {"rope_type": "default", "rope_theta": 300.0},
    },
}
_GEMMA_4 = {
    **{"sliding_window": WINDOW, "layer_types": [S, F, S, F], "final_logit_softcapping": 3.0},
    **{"global_head_dim": 24, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
}
_GEMMA_4_LARGE = _GEMMA_4 | {"hidden_size_per_layer_input": 0}
_GEMMA_4_SMALL = _GEMMA_4 | {
    **{"attention_k_eq_v": False, "num_global_key_value_heads": None},
    **{"hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": TINY["vocab_size"]},
    **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
}
_EXPERTS = {"num_experts": 7, "moe_intermediate_size": 21}
_QWEN_EXPERTS = _EXPERTS | {"num_experts_per_tok": 3}
_QWEN_3_5 = {
    **{"head_dim": 24, "layer_types": [L, L, F, L], "mtp_num_hidden_layers": 1},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 13, "linear_value_head_dim": 35},
}
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral": ("ministral", {"sliding_window": WINDOW, "layer_types": [F, S, S, S]}),
    "ministral3": ("ministral3", _MINISTRAL_3),
    "phi3": ("phi3", _NO_PAD | {"sliding_window": WINDOW}),
    "phi4-mini": ("phi3", _LONGROPE),
    "gemma3": ("gemma3_text", _GEMMA_3),
    "gemma4": ("gemma4_text", _GEMMA_4_LARGE),
    "gemma4-unified": ("gemma4_unified_text", _GEMMA_4),
    "gemma4-e": ("gemma4_text", _GEMMA_4_SMALL),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA_4_LARGE | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5}),
    "qwen3-moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", _QWEN_3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        _QWEN_3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 27},
    ),
}


def save_family(folder, name, **overrides):
    model_type, options = FAMILIES[name]
    save_tiny_model(folder, model_type, **options | overrides)
    save_byte_tokenizer(folder, added=["<a>", "<b>", "<c>", "<d>"])  # a token for every row
    if "mtp_num_hidden_layers" in options:
        _add_mtp_head(folder)
    return folder


def make_mtp_model(folder):
    """Transformers has no such head, but it has its layer: here in a model of just that one."""
    config = transformers.AutoConfig.from_pretrained(folder)
    config.num_hidden_layers, config.layer_types = 1, [F]
    torch.manual_seed(1)
    model = transformers.AutoModel.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    )
    model.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    for name in ("embedding", "hidden"):
        model.add_module(f"pre_fc_norm_{name}", type(model.norm)(config.hidden_size))
    randomize_gains_and_biases(model)
    return model.bfloat16().float().requires_grad_(False)


def _add_mtp_head(folder):
    path, own = folder / "model.safetensors", make_mtp_model(folder).bfloat16().state_dict()
    head = {f"mtp.{name}": tensor for name, tensor in own.items() if "embed_tokens" not in name}
    save_file(load_file(path) | head, path, {"format": "pt"})


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def convert(*folders):
    """Each gets a GGUF beside it, from llama.cpp's own converter."""
    command = [
        sys.executable,
        ROOT / "tests/oracles/convert.py",
        LLAMA_CPP,
        *folders,
    ]
    run = subprocess.run([*command, "--", "--outtype", "f32"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
