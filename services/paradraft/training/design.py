"""The network to train for a verifier: a new one, or one that goes on from a checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint, made_for
from paradraft.drafter.config import DrafterConfig
from paradraft.models.source import ModelSource
from paradraft.models.weights import ModelWeights
from paradraft.training.algorithms import NETWORKS
from paradraft.training.algorithms.network import Frozen, Teacher, TrainableNetwork
from paradraft.training.data.shard import Answer
from paradraft.training.modules import root_mean_square

ROWS_FOR_SCALES = 8192
LOUDNESS = 32.0  # all that a block's slot knows of the context comes through its layers


def build_network(
    design: DrafterConfig | Checkpoint,
    model: ModelSource,
    answers: Sequence[Answer],
    read_states: Callable[[Answer], Tensor],
    device: torch.device,
    loudness: float | None = None,
) -> TrainableNetwork:
    """A resumed run gives the `loudness` that it began with."""
    verifier, weights = model.dimensions, ModelWeights(model)
    if isinstance(design, Checkpoint):
        config, token_ids = replace(design.config, calibration=None), design.token_ids
        embedding, head = design.tensors[EMBEDDING], design.tensors[HEAD]
    else:
        by_frequency = _rank_tokens(answers, verifier.vocab_size)
        config = replace(design, mask_token=int(by_frequency[-1]))
        token_ids = by_frequency[: config.draft_vocab_size].sort().values
        embedding, head = weights.embedding(), weights.output_head(token_ids)

    dtype = fastest_dtype(device)
    frozen = Frozen(
        embedding=embedding.to(device, dtype),
        head=head.to(device, dtype),
        token_ids=token_ids.to(device),
        feature_scales=_measure_feature_scales(config, answers, read_states).to(device),
        teacher=Teacher(
            weights.final_norm().to(device, torch.float32),
            verifier.norm_epsilon,
            weights.output_head(token_ids).to(device, dtype),
            verifier.logit_cap,
        ),
        loudness=loudness or _choose_loudness(design),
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


def _choose_loudness(design: DrafterConfig | Checkpoint) -> float:
    """A trained drafter's own, or a step of the usual size would overwrite its quieter layers."""
    if not isinstance(design, Checkpoint):
        return LOUDNESS
    down, up, embedding = (
        root_mean_square(design.tensors[name])
        for name in ("layers.0.mlp.down_proj.weight", "layers.0.mlp.up_proj.weight", EMBEDDING)
    )
    return (down / up / embedding).nan_to_num(1).clamp(1, LOUDNESS).item()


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
