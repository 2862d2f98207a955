"""Any drafter that we can serve, as a checkpoint for other programs."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.drafter import checkpoint
from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.engines import ENGINES, Engine
from paradraft.drafter.formats import describe_config
from paradraft.models import open_model
from paradraft.models.hub import find_drafter
from paradraft.models.source import ModelSource
from paradraft.models.weights import ModelWeights


class Exported(NamedTuple):
    config: DrafterConfig
    is_flat: bool  # otherwise in the Speculators format
    advice: dict[str, str]  # for each of ENGINES, how to run it there or why not


def export(source: str, verifier: str | None, out: Path, engine: str | None = None) -> Exported:
    """For one of ENGINES, or else in the Speculators format if that can hold it."""
    checkpoint.refuse_to_overwrite(out)
    model = open_model(verifier or _named_verifier(source))
    read = checkpoint.read_checkpoint(source, model)
    config, copies = _naming(model, read.config), _find_copies(read, model)
    facts = config, model.dimensions, EMBEDDING not in copies, HEAD not in copies
    engines = {name: kind(*facts) for name, kind in ENGINES.items()}

    dtype = checkpoint.name_dtype(read.tensors)
    if engine is None:
        described = describe_config(config, dtype)
    elif refusal := engines[engine].refusal:
        raise UserError(refusal)
    else:
        described = engines[engine].describe(dtype)
    is_flat = "speculators_model_type" not in described
    tensors = _choose_tensors(read, copies, is_flat)
    with checkpoint.claiming(out):
        checkpoint.refuse_to_overwrite(out)
        checkpoint.write_checkpoint(out, config, tensors, read.token_ids, described)

    def advise(name: str, one: Engine) -> str:
        if one.refusal:
            return one.refusal
        if one.describe(dtype) == described:
            return one.usage(out)
        return f"For {one.name}, export it with --engine {name}."

    return Exported(config, is_flat, {name: advise(name, one) for name, one in engines.items()})


def _named_verifier(source: str) -> str:
    match read_json(find_drafter(source) / "config.json"):
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}}:
            return name
    raise UserError(f"The drafter {source} does not name its verifier. Give it with --model.")


def _naming(model: ModelSource, config: DrafterConfig) -> DrafterConfig:
    """Exporting trains nothing, so the drafter keeps its record of the weights it learned from."""
    origin = checkpoint.made_for(config, model).origin._replace(
        fingerprint=config.origin.fingerprint,
        layers_fingerprint=config.origin.layers_fingerprint,
        num_layers=model.dimensions.num_layers,
    )
    return replace(config, origin=origin)


def _find_copies(read: Checkpoint, model: ModelSource) -> set[str]:
    """Which of the embedding and the head are the verifier's, whether borrowed or stored again."""
    weights = ModelWeights(model)
    readers = {EMBEDDING: weights.embedding, HEAD: lambda: weights.output_head()[read.token_ids]}
    return {
        name
        for name, theirs in readers.items()
        if name in read.borrowed or theirs().to(read.tensors[name].dtype).equal(read.tensors[name])
    }


def _choose_tensors(read: Checkpoint, copies: set[str], is_flat: bool) -> dict[str, Tensor]:
    """All but those that the format's readers take from the verifier."""
    config, left_out = read.config, set(copies if is_flat else read.borrowed)
    if config.is_eagle or config.draft_vocab_size < config.decoder.vocab_size:
        left_out.discard(HEAD)
    if config.is_eagle and not is_flat:
        left_out.discard(EMBEDDING)
    return {name: tensor for name, tensor in read.tensors.items() if name not in left_out}
