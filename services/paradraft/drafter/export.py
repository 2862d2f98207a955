"""Any drafter that we can serve, as a Speculators checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.drafter import checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.models import open_model
from paradraft.models.hub import find_drafter

log = logging.getLogger(__name__)


def export(source: str, verifier: str | None, out: Path) -> DrafterConfig:
    checkpoint.refuse_to_overwrite(out)
    model = open_model(verifier or _named_verifier(source))
    read = checkpoint.read_checkpoint(source, model)
    config = checkpoint.made_for(read.config, model)
    # Exporting trains nothing, so the drafter keeps its record of the weights that it learned from.
    first = read.config.origin
    origin = config.origin._replace(
        fingerprint=first.fingerprint, layers_fingerprint=first.layers_fingerprint
    )
    config = replace(config, origin=origin)

    # What the package itself leaves out, for its readers to take from the verifier.
    left_out = set() if config.is_eagle else set(read.borrowed)
    if config.draft_vocab_size < config.decoder.vocab_size:
        left_out.discard(checkpoint.HEAD)
    tensors = {name: tensor for name, tensor in read.tensors.items() if name not in left_out}
    with checkpoint.claiming(out):
        checkpoint.refuse_to_overwrite(out)
        checkpoint.write_checkpoint(out, config, tensors, read.token_ids)
    if config.algorithm == "dflash" and len({mask.causal for mask in config.decoder.layers}) > 1:
        log.warning("vLLM will make this drafter's full layers causal, and accept fewer drafts.")
    if config.algorithm == "dflash" and config.sample_from_anchor:
        log.warning("This DFlash is anchor-first. A reader that assumes fill-in is one slot off.")
    return config


def vllm_settings(config: DrafterConfig, folder: Path) -> dict[str, Any]:
    """For its --speculative-config."""
    return {
        "model": str(folder.resolve()),
        "method": "eagle3" if config.is_eagle else config.algorithm,
        "num_speculative_tokens": config.num_drafts,
        **({"parallel_drafting": True} if config.algorithm == "peagle" else {}),
    }


def _named_verifier(source: str) -> str:
    match read_json(find_drafter(source) / "config.json"):
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}}:
            return name
    raise UserError(f"The drafter {source} does not name its verifier. Give it with --model.")
