"""Any drafter that we can serve, as a checkpoint for other programs."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.drafter import checkpoint
from paradraft.drafter.checkpoint import EMBEDDING, HEAD, Checkpoint
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.engines import ENGINES, Engine, LlamaCpp
from paradraft.drafter.formats import describe_config
from paradraft.models import open_model
from paradraft.models.layers import format_of
from paradraft.models.source import ModelSource
from paradraft.models.weights import ModelWeights, is_copy

if TYPE_CHECKING:
    from paradraft.models.gguf.model import GgufModel


class Exported(NamedTuple):
    config: DrafterConfig
    format: Literal["Speculators", "flat", "GGUF"]
    advice: dict[str, str]  # for each of ENGINES, how to run it there or why not


def export(source: str, verifier: str | None, out: Path, engine: str | None = None) -> Exported:
    """For one of ENGINES, or else in the Speculators format if that can hold it."""
    checkpoint.refuse_to_overwrite(out)
    model = open_model(verifier or _named_verifier(source))
    read = checkpoint.read_checkpoint(source, model)
    if read.config.has_gemmas_layers:
        raise UserError("A drafter with Gemma 4's layers has no other format. Use it as it is.")
    config, copies = _naming(model, read.config), _find_copies(read, model)
    facts = config, model.dimensions, EMBEDDING not in copies, HEAD not in copies
    engines = {name: kind(*facts) for name, kind in ENGINES.items()}

    chosen, dtype = engines.get(engine or ""), checkpoint.name_dtype(read.tensors)
    if chosen and chosen.refusal:
        raise UserError(chosen.refusal)
    if isinstance(chosen, LlamaCpp) and model.is_converted:
        _write_gguf(out, read, copies, cast("GgufModel", model))
        return Exported(config, "GGUF", {"llama.cpp": chosen.usage(out, is_converted=True)})
    if config.rope.divisors:
        raise UserError(
            "Only a GGUF can hold its RoPE. Give --engine llama.cpp, and a GGUF --model."
        )
    described = chosen.describe(dtype) if chosen else describe_config(config, dtype)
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

    advice = {name: advise(name, one) for name, one in engines.items()}
    return Exported(config, "flat" if is_flat else "Speculators", advice)


def _write_gguf(out: Path, read: Checkpoint, copies: set[str], model: "GgufModel") -> None:
    from paradraft.drafter.gguf_files import write_drafter

    tensors, path = _choose_tensors(read, copies, is_flat=True), out / checkpoint.GGUF_FILE
    with checkpoint.claiming(out):
        checkpoint.refuse_to_overwrite(out)
        write_drafter(path, read.config, tensors, read.token_ids, model.tokenizer_keys)


def _named_verifier(source: str) -> str:
    match checkpoint.read_stored_config(source):
        case {"speculators_config": {"verifier": {"name_or_path": str(name)}}}:
            return name
    raise UserError(f"The drafter {source} does not name its verifier. Give it with --model.")


def _naming(model: ModelSource, config: DrafterConfig) -> DrafterConfig:
    """Exporting trains nothing, so the drafter keeps its record of the weights it learned from."""
    origin = checkpoint.made_for(config, model).origin._replace(
        fingerprint=config.origin.fingerprint,
        layers_fingerprint=config.origin.layers_fingerprint,
        norms_fingerprint=config.origin.norms_fingerprint,
        num_layers=model.dimensions.num_layers,
    )
    return replace(config, origin=origin)


def _find_copies(read: Checkpoint, model: ModelSource) -> set[str]:
    """Which of the embedding and the head are the verifier's, whether borrowed or stored again."""
    weights = ModelWeights(model)
    tables = {
        EMBEDDING: (weights.embedding, format_of(weights.packed_embedding())),
        HEAD: (lambda: weights.output_head(read.token_ids), weights.head_format()),
    }
    return {
        name
        for name, (theirs, stored) in tables.items()
        if name in read.borrowed or is_copy(read.tensors[name], theirs(), stored)
    }


def _choose_tensors(read: Checkpoint, copies: set[str], is_flat: bool) -> dict[str, Tensor]:
    """All but those that the format's readers take from the verifier."""
    config, left_out = read.config, set(copies if is_flat else read.borrowed)
    if config.is_eagle or config.draft_vocab_size < config.decoder.vocab_size:
        left_out.discard(HEAD)
    if config.is_eagle and not is_flat:
        left_out.discard(EMBEDDING)
    return {name: tensor for name, tensor in read.tensors.items() if name not in left_out}
