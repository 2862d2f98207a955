"""The network to train for a verifier: a new one, or one that goes on from a checkpoint."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint, made_for
from paradraft.drafter.config import Algorithm, DrafterConfig, Origin
from paradraft.models.source import ModelSource
from paradraft.models.spec import Dimensions
from paradraft.models.weights import ModelWeights
from paradraft.speculation.interface import usual_taps
from paradraft.training.algorithms import NETWORKS
from paradraft.training.algorithms.network import Frozen, Teacher, TrainableNetwork
from paradraft.training.data.shard import Answer

DRAFT_VOCAB_SIZE = 4096
MLP_RATIO = 1.75
# With a window, long prompts neither cost the drafter more nor show it distances it never saw.
WINDOW = 256
ROWS_FOR_SCALES = 8192

_VARIANTS: dict[Algorithm, dict[str, Any]] = {
    "eagle3": {"norm_before_residual": True, "norm_output": True},
    "peagle": {"norm_before_residual": True},
    "dflash": {},  # fill-in, which is the layout that other engines serve it in
    "dspark": {
        "sample_from_anchor": True,
        "markov_rank": 64,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    algorithm: Algorithm = "dspark"
    num_speculative_tokens: int = 4
    num_layers: int | None = None  # EAGLE-3 pays for its layers at every draft, so it gets one
    draft_vocab_size: int | None = None


def design_config(shape: Shape, verifier: Dimensions) -> DrafterConfig:
    """Its mask token is provisional until `build_network` has seen the answers."""
    if (shape.draft_vocab_size or 0) > verifier.vocab_size:
        raise UserError(f"--draft-vocab-size exceeds the model's {verifier.vocab_size} tokens.")
    num_layers = shape.num_layers or (1 if shape.algorithm == "eagle3" else 2)
    return DrafterConfig(
        algorithm=shape.algorithm,
        layers=_describe_layers(verifier, num_layers),
        origin=Origin(),
        tap_layers=usual_taps(verifier.num_layers),
        num_drafts=shape.num_speculative_tokens,
        draft_vocab_size=shape.draft_vocab_size or min(DRAFT_VOCAB_SIZE, verifier.vocab_size),
        mask_token=0,
        **_VARIANTS[shape.algorithm],
    )


def build_network(
    design: DrafterConfig | Checkpoint,
    model: ModelSource,
    answers: Sequence[Answer],
    read_states: Callable[[Answer], Tensor],
    device: torch.device,
) -> TrainableNetwork:
    verifier, weights = model.dimensions, ModelWeights(model)
    verifier_head = weights.output_head()
    if isinstance(design, Checkpoint):
        config, token_ids = replace(design.config, calibration=None), design.token_ids
        embedding, head = design.tensors[EMBEDDING], design.tensors[HEAD]
    else:
        by_frequency = _rank_tokens(answers, verifier.vocab_size)
        config = replace(design, mask_token=int(by_frequency[-1]))
        token_ids = by_frequency[: config.draft_vocab_size].sort().values
        embedding, head = weights.embedding(), verifier_head[token_ids]

    dtype = fastest_dtype(device)
    frozen = Frozen(
        embedding=embedding.to(device, dtype),
        head=head.to(device, dtype),
        token_ids=token_ids.to(device),
        feature_scales=_measure_feature_scales(config, answers, read_states).to(device),
        teacher=Teacher(
            weights.final_norm().to(device, torch.float32) + verifier.gain_offset,
            verifier.norm_epsilon,
            verifier_head[token_ids].to(device, dtype),
            verifier.logit_cap,
        ),
    )
    network = NETWORKS[config.algorithm](made_for(config, model), frozen).to(device)
    if isinstance(design, Checkpoint):
        network.load_standard_tensors(design.tensors)
    return network


def tensors_to_store(
    network: TrainableNetwork, design: DrafterConfig | Checkpoint
) -> dict[str, Tensor]:
    tensors = network.standard_tensors() | {HEAD: network.frozen.head}
    if isinstance(design, Checkpoint) and EMBEDDING not in design.borrowed:
        tensors[EMBEDDING] = network.frozen.embedding
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 is several times faster than fp32 where the hardware has it, and slower where not."""
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if device.type == "cuda" or has_bf16 else torch.float32


def _describe_layers(verifier: Dimensions, num_layers: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": verifier.vocab_size,
        "hidden_size": verifier.hidden_size,
        "intermediate_size": 32 * math.ceil(verifier.hidden_size * MLP_RATIO / 32),
        "num_hidden_layers": num_layers,
        "num_attention_heads": verifier.num_heads,
        "num_key_value_heads": verifier.num_kv_heads,
        "head_dim": verifier.head_dim,
        "rms_norm_eps": verifier.norm_epsilon,
        "max_position_embeddings": verifier.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "layer_types": ["sliding_attention"] * num_layers,
        "sliding_window": WINDOW,
        "use_sliding_window": True,
    }


def _rank_tokens(answers: Sequence[Answer], vocab_size: int) -> Tensor:
    generated = torch.cat([answer.tokens[answer.num_prompt_tokens :] for answer in answers])
    return generated.bincount(minlength=vocab_size).argsort(descending=True, stable=True)


def _measure_feature_scales(
    config: DrafterConfig, answers: Sequence[Answer], read_states: Callable[[Answer], Tensor]
) -> Tensor:
    """Brings each channel to unit size. Prompts are left out: their first states are huge."""
    if config.norm_before_fc or config.fc_norm:
        return torch.ones(config.feature_width)
    squares, num_rows = torch.zeros(config.feature_width), 0
    for answer in answers:
        states = read_states(answer)[answer.num_prompt_tokens :, : len(config.tap_layers)]
        if not len(states):  # a store may have lost them since
            continue
        squares += states.flatten(1).float().square().sum(0)
        num_rows += len(states)
        if num_rows >= ROWS_FOR_SCALES:
            break
    return (squares / max(1, num_rows) + 1e-8).rsqrt()
