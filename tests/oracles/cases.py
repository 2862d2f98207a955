"""The drafters that the oracles make, and the rounds that both sides run."""

import random

from support.models import TINY, VOCAB_SIZE

NUM_DRAFTS, WINDOW, NUM_VERIFIER_LAYERS = 4, 20, 8
TOKEN_IDS = sorted(random.Random(0).sample(range(VOCAB_SIZE), 100))
FULL, SLIDING = "full_attention", "sliding_attention"


def recipe(algorithm, model_type, layer_types, layers=None, **options):
    layers = {
        **TINY,
        "model_type": model_type,
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "sliding_window": WINDOW,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        **({"use_sliding_window": True} if model_type == "qwen3" else {}),
        **(layers or {}),
    }
    if algorithm not in ("zlab", "specforge"):
        options = {
            "target_layer_ids": [1, 4, 6],
            "mask_token_id": 5,
            "norm_before_residual": False,
            "ttt_steps": NUM_DRAFTS,
            "num_depths": NUM_DRAFTS,
            "markov_rank": 7,
            **options,
        }
    return {"algorithm": algorithm, "layers": layers, "options": options}


def zlab(layer_types, dflash_config, **options):
    dflash_config = {"mask_token_id": 5, **dflash_config}
    options |= {"dflash_config": dflash_config, "num_target_layers": NUM_VERIFIER_LAYERS}
    return recipe("zlab", "qwen3", layer_types, **options)


def specforge_eagle(architecture, num_layers, layers=None, **options):
    options |= {"architectures": [architecture], "draft_vocab_size": len(TOKEN_IDS)}
    return recipe("specforge", "llama", [FULL] * num_layers, layers, **options)


def specforge_dspark(layer_types, **own):
    own = {"mask_token_id": 5, "target_layer_ids": [0, 3, 5], "markov_rank": 7, **own}
    options = {"block_size": NUM_DRAFTS, "num_target_layers": NUM_VERIFIER_LAYERS}
    options |= {"architectures": ["DSparkDraftModel"], "dflash_config": own}
    return recipe("specforge", "qwen3", layer_types, **options)


DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 12, "selector_rank": 7, "selector_top_k": 6}
SCALED_ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}
FILL_IN = {"sample_from_anchor": False, "block_size": NUM_DRAFTS + 1}
ANCHOR_FIRST = {"sample_from_anchor": True, "block_size": NUM_DRAFTS}

RECIPES = {
    "eagle3": recipe("eagle3", "llama", [FULL], reduced=True, target_layer_ids=[2, 4, 5]),
    "eagle3-qwen3": recipe("eagle3", "qwen3", [FULL], target_layer_ids=[0, 3]),
    "eagle3-normed-residual": recipe(
        "eagle3",
        "llama",
        [FULL, FULL],
        {"attention_bias": True},
        norm_before_residual=True,
        norm_before_fc=True,
    ),
    "eagle3-normed-output": recipe("eagle3", "qwen3", [SLIDING], fc_norm=True, norm_output=True),
    "peagle": recipe("peagle", "llama", [FULL] * 3, reduced=True),
    "peagle-sliding": recipe(
        "peagle", "qwen3", [SLIDING] * 2, norm_before_residual=True, norm_before_fc=True
    ),
    "peagle-tap-norms": recipe("peagle", "qwen3", [SLIDING, FULL], fc_norm=True),
    "dflash": recipe("dflash", "llama", [FULL] * 2, reduced=True, **FILL_IN),
    "dflash-anchor-first": recipe("dflash", "qwen3", [FULL] * 2, **ANCHOR_FIRST),
    "dflash-mixed": recipe("dflash", "qwen3", [SLIDING, FULL], **FILL_IN),
    "dspark": recipe("dspark", "qwen3", [FULL] * 2, **ANCHOR_FIRST),
    "dspark-fill-in": recipe("dspark", "llama", [SLIDING] * 2, reduced=True, **FILL_IN),
    "dspark-non-causal": recipe(
        "dspark",
        "qwen3",
        [SLIDING],
        sliding_window_non_causal=True,
        confidence_head_with_markov=False,
        **ANCHOR_FIRST,
    ),
    "dspark-no-markov": recipe(
        "dspark", "qwen3", [FULL], markov_rank=0, confidence_head_with_markov=False, **ANCHOR_FIRST
    ),
    "dspark-no-confidence": recipe(
        "dspark", "qwen3", [FULL], enable_confidence_head=False, **FILL_IN
    ),
    "zlab": zlab([FULL] * 2, {"target_layer_ids": [0, 3, 5]}, block_size=5),
    "zlab-usual-taps": zlab([SLIDING, FULL, SLIDING], {"block_size": 5}),
    "zlab-non-causal": zlab(
        [SLIDING] * 2, {"block_size": 5, "target_layer_ids": [2]}, is_causal=False
    ),
    "zlab-causal": zlab([FULL] * 2, {"block_size": 5, "target_layer_ids": [1, 2]}, is_causal=True),
}
# Only served. Training has no need of other makers' layouts, and refuses the last three.
SERVED_RECIPES = {
    "specforge-eagle3": specforge_eagle(
        "LlamaForCausalLMEagle3",
        1,
        SCALED_ROPE,
        fc_norm=True,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
    ),
    "specforge-peagle": specforge_eagle("PEagleDraftModel", 2, SCALED_ROPE),
    "specforge-dspark": specforge_dspark([FULL] * 2, confidence_head_alpha=1.0),
    "specforge-dspark-sliding": specforge_dspark(
        [SLIDING] * 2, enable_confidence_head=True, confidence_head_with_markov=True
    ),
    "dflash2": recipe("dflash2", "qwen3", [FULL] * 2, **DFLASH2, **ANCHOR_FIRST),
    "zlab-dflash2": zlab(
        [SLIDING] * 2,
        {"block_size": 5, "output_multiplier": 0.7, "final_logit_softcapping": 4, **DFLASH2},
        is_causal=False,
    ),
    "zlab-gemma": zlab(
        [SLIDING, FULL],
        {"block_size": 5, "input_embedding_scale": TINY["hidden_size"] ** 0.5},
        final_logit_softcapping=2.0,
    ),
}


def play(seed, prompt_length, num_rounds=10):
    """A sequence's rounds, each as its committed tokens and its drafts."""
    rng = random.Random(seed)
    committed, rounds = rng.choices(TOKEN_IDS, k=prompt_length), []
    for number in range(num_rounds):
        drafts = rng.choices(TOKEN_IDS, k=NUM_DRAFTS)
        rounds.append((committed, drafts))
        committed = [
            *committed,
            *drafts[: (number + seed) % (NUM_DRAFTS + 1)],
            rng.choice(TOKEN_IDS),
        ]
    return rounds


# One begins inside the window, and one far enough beyond it for old blocks to be freed.
SEQUENCES = [play(0, prompt_length=4), play(2, prompt_length=60)]
