"""DSpark checkpoints, in the Speculators format. docs/training.md describes it."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from paradraft.errors import UserError
from paradraft.model_files import read_json
from paradraft.nn.config import DecoderConfig, parse_decoder_config, whole_number
from paradraft.speculation.interface import MAX_DRAFT_TOKENS

FORMAT_VERSION = 1

# The variant that we implement, and what a config means when it leaves a key out.
_VARIANT = {
    "speculators_model_type": ("dspark", None),
    "sample_from_anchor": (True, False),
    "sliding_window_non_causal": (False, False),
    "markov_head_type": ("vanilla", "vanilla"),
    "enable_confidence_head": (True, True),
    "confidence_head_with_markov": (True, True),
    "paradraft_format_version": (FORMAT_VERSION, FORMAT_VERSION),
}


@dataclass(frozen=True)
class DSparkConfig:
    decoder: DecoderConfig
    verifier_name: str
    verifier_fingerprint: str | None
    tap_layers: tuple[int, ...]
    block_size: int
    mask_token: int
    draft_vocab_size: int
    markov_rank: int

    @property
    def max_context(self) -> int:
        return max(mask.window or self.decoder.rope.max_positions for mask in self.decoder.masks)


def read_config(folder: Path) -> DSparkConfig:
    return parse_config(read_json(folder / "config.json"), str(folder))


def parse_config(config: dict[str, Any], name: str) -> DSparkConfig:
    for key, (supported, default) in _VARIANT.items():
        if config.get(key, default) != supported:
            raise UserError(
                f"The drafter {name} is not supported: its {key} is {config.get(key, default)!r}, "
                f"and only {supported!r} is."
            )
    try:
        decoder = parse_decoder_config(config["transformer_layer_config"])
        # Block layers always have these norms, and only sliding ones are causal within the block.
        masks = tuple(replace(mask, causal=mask.window is not None) for mask in decoder.masks)
        parsed = DSparkConfig(
            decoder=replace(decoder, has_qk_norms=True, masks=masks),
            verifier_name=config["speculators_config"]["verifier"]["name_or_path"],
            verifier_fingerprint=config.get("paradraft_verifier_fingerprint"),
            tap_layers=tuple(sorted(map(whole_number, config["aux_hidden_state_layer_ids"]))),
            block_size=whole_number(config["block_size"]),
            mask_token=whole_number(config["mask_token_id"]),
            draft_vocab_size=whole_number(config["draft_vocab_size"]),
            markov_rank=whole_number(config["markov_rank"]),
        )
        if not 1 <= parsed.block_size <= MAX_DRAFT_TOKENS:
            raise ValueError(f"block_size must lie between 1 and {MAX_DRAFT_TOKENS}")
        if parsed.mask_token >= decoder.vocab_size:
            raise ValueError("mask_token_id lies outside the vocabulary")
        if not parsed.tap_layers:
            raise ValueError("aux_hidden_state_layer_ids must name layers")
    except KeyError as error:
        raise UserError(f"The config.json of the drafter {name} lacks {error}.") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The config.json of the drafter {name} is wrong: {error}.") from error
    return parsed


def check_fit(config: DSparkConfig, model: str, model_config: DecoderConfig) -> None:
    mismatches = [
        f"its {name} is {ours}, and the model's is {theirs}"
        for name, ours, theirs in [
            ("hidden size", config.decoder.hidden_size, model_config.hidden_size),
            ("vocabulary size", config.decoder.vocab_size, model_config.vocab_size),
        ]
        if ours != theirs
    ]
    if config.tap_layers[-1] > model_config.num_layers:
        mismatches.append(f"it reads layer {config.tap_layers[-1]} of {model_config.num_layers}")
    if mismatches:
        raise UserError(
            f"The drafter was made for {config.verifier_name} and does not fit {model}: "
            f"{'; '.join(mismatches)}. Make one with `paradraft train`, or use --drafter lookup."
        )


def describe(
    *,
    layer_config: dict[str, Any],
    verifier_name: str,
    verifier_fingerprint: str,
    verifier_architectures: list[str],
    tap_layers: tuple[int, ...],
    block_size: int,
    mask_token: int,
    draft_vocab_size: int,
    markov_rank: int,
) -> dict[str, Any]:
    """The content of a checkpoint's config.json."""
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": block_size,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        **{key: supported for key, (supported, _) in _VARIANT.items()},
        "architectures": ["DSparkDraftModel"],
        "aux_hidden_state_layer_ids": list(tap_layers),
        "block_size": block_size,
        "draft_vocab_size": draft_vocab_size,
        "dtype": "bfloat16",
        "markov_rank": markov_rank,
        "mask_token_id": mask_token,
        "paradraft_verifier_fingerprint": verifier_fingerprint,
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": verifier_name, "architectures": verifier_architectures},
        },
        "speculators_version": "0.9.0",
        "target_hidden_size": None,
        "tie_word_embeddings": False,
        "transformer_layer_config": layer_config,
    }


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {
        name: (tensor.bfloat16() if tensor.is_floating_point() else tensor).cpu().contiguous()
        for name, tensor in tensors.items()
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # safetensors sets 0600
