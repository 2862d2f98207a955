"""The drafter to train for a verifier: its shape, its vocabulary and what it borrows."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paradraft.drafter import checkpoint
from paradraft.model_files import read_json
from paradraft.nn import weights
from paradraft.nn.config import DecoderConfig, read_model_config
from paradraft.training.answer_store import Answer
from paradraft.training.network import DSparkNetwork, Frozen

NUM_TAPS = 4
NUM_LAYERS = 2
BLOCK_SIZE = 4
DRAFT_VOCAB_SIZE = 4096
MARKOV_RANK = 64
MLP_RATIO = 1.75
# With a window, long prompts neither cost the drafter more nor show it distances it never saw.
WINDOW = 256
ANSWERS_FOR_SCALES = 200


def choose_taps(num_layers: int) -> tuple[int, ...]:
    """Evenly spread. Engines disagree on what the state after the last layer is, so not that."""
    last = num_layers - 1
    first = min(2, last // 2)
    spacing = (last - first) / (NUM_TAPS - 1)
    return tuple(sorted({round(first + tap * spacing) for tap in range(NUM_TAPS)}))


def design_drafter(
    model: str, folder: Path, answers: Sequence[Answer], device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, Any], DSparkNetwork]:
    """An untrained network, and the config.json that describes it."""
    verifier, files = read_model_config(folder), weights.WeightFiles(folder)
    embedding = weights.read_embedding(files, verifier)
    generated = torch.cat([answer.tokens[answer.num_prompt_tokens :] for answer in answers])
    counts = generated.bincount(minlength=verifier.vocab_size)
    by_frequency = counts.argsort(descending=True, stable=True)
    token_ids = by_frequency[:DRAFT_VOCAB_SIZE].sort().values

    config = checkpoint.describe(
        layer_config=_describe_layers(verifier),
        verifier_name=model,
        verifier_fingerprint=weights.fingerprint(embedding),
        verifier_architectures=read_json(folder / "config.json").get("architectures", []),
        tap_layers=choose_taps(verifier.num_layers),
        block_size=BLOCK_SIZE,
        mask_token=int(by_frequency[-1]),
        draft_vocab_size=len(token_ids),
        markov_rank=MARKOV_RANK,
    )
    frozen = Frozen(
        embedding=embedding.to(device, dtype),
        final_norm=weights.read_final_norm(files, verifier).to(device),
        head=weights.read_output_head(files, verifier)[token_ids].to(device, dtype),
        token_ids=token_ids.to(device),
        feature_scales=_measure_feature_scales(answers).to(device),
    )
    return config, DSparkNetwork(checkpoint.parse_config(config, model), frozen).to(device)


def _describe_layers(verifier: DecoderConfig) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": verifier.vocab_size,
        "hidden_size": verifier.hidden_size,
        "intermediate_size": 32 * math.ceil(verifier.hidden_size * MLP_RATIO / 32),
        "num_hidden_layers": NUM_LAYERS,
        "num_attention_heads": verifier.num_heads,
        "num_key_value_heads": verifier.num_kv_heads,
        "head_dim": verifier.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": verifier.norm_epsilon,
        "max_position_embeddings": verifier.rope.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "layer_types": ["sliding_attention"] * NUM_LAYERS,
        "sliding_window": WINDOW,
        "use_sliding_window": True,
    }


def _measure_feature_scales(answers: Sequence[Answer]) -> Tensor:
    """Brings each channel to unit size. Prompts are left out: their first states are huge."""
    sample = answers[:ANSWERS_FOR_SCALES]
    features = torch.cat([answer.states[answer.num_prompt_tokens :, :-1] for answer in sample])
    return (features.flatten(1).float().square().mean(0) + 1e-8).rsqrt()
