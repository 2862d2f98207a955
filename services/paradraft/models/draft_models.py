"""Language models as drafters: which sources are one, and whether it fits the user's model."""

from paradraft.core.deployment import MTP, SELF
from paradraft.core.errors import UserError
from paradraft.core.files import Json, read_json
from paradraft.models import open_model
from paradraft.models.gguf.finding import find_parts, is_gguf
from paradraft.models.hub import NAMED_DRAFTERS, find_folder
from paradraft.models.shapes import mtp_shapes
from paradraft.models.sizes import count_step_bytes
from paradraft.models.source import ModelSource

MAX_SHARE_AT_8_BITS = 0.25  # of the model's bytes. A larger drafter gains more by being halved
_GGUF_DRAFTERS = ("eagle3", "dflash")
_DRAFTERS_KEYS = {"speculators_model_type", "draft_vocab_size", "dflash_config", "target_layer_ids"}


def is_draft_model(source: str) -> bool:
    """Rather than a network that reads hidden states. It downloads no weights, except a GGUF's."""
    if source in NAMED_DRAFTERS:
        return source == SELF
    if not is_gguf(source):
        return _is_language_model(
            read_json(find_folder(source, ["config.json"], []) / "config.json")
        )
    from paradraft.models.gguf.file import read_gguf  # a GPU's machine may lack the package

    keys, _ = read_gguf(find_parts(source, of_drafter=True))
    return keys.get("general.architecture") not in _GGUF_DRAFTERS


def is_untrainable(source: str) -> bool:
    return source == MTP or is_draft_model(source)


def has_mtp_head(model: ModelSource, *, may_download: bool = True) -> bool:
    """Fine-tunes and GGUFs often drop it. Without the weights, it goes by the config."""
    if not model.spec.mtp_layer:
        return False
    try:
        return (
            mtp_shapes(model.spec).keys() <= model.usual_tensors(may_download=may_download).keys()
        )
    except UserError:
        if may_download:
            raise
        return True


def open_draft_model(source: str, model: ModelSource) -> ModelSource:
    """Refuses one that cannot draft for `model`, before any safetensors download."""
    try:
        small = model if source == SELF else open_model(source)
        _ = small.spec
        if source != SELF:
            _check_vocabulary(small, model)
        elif model.is_quantized:
            raise UserError("Its weights are already rounded, so a copy would be no faster.")
    except UserError as error:
        raise UserError(f"--drafter {source} cannot draft for {model.name}. {error}") from error
    return small


def choose_rounding(small: ModelSource, model: ModelSource) -> str | None:
    """As for --quantization, on the C kernels."""
    if small.is_quantized:
        return None
    try:
        is_small = count_step_bytes(small, "q8_0") <= MAX_SHARE_AT_8_BITS * count_step_bytes(model)
    except UserError:  # only vLLM runs that model
        is_small = True
    return "q8_0" if is_small else "q4_0"


def _is_language_model(config: Json) -> bool:
    """Some drafters name a language model's architecture too. The first EAGLE has one layer."""
    name = str((config.get("architectures") or [""])[0])
    return (
        name.endswith(("ForCausalLM", "ForConditionalGeneration"))
        and "eagle" not in name.lower()
        and _DRAFTERS_KEYS.isdisjoint(config)
        and config.get("num_hidden_layers") != 1
    )


def _check_vocabulary(small: ModelSource, model: ModelSource) -> None:
    """Padding has no text, and an added token at worst spoils a draft."""
    codecs = small.tokenizer, model.tokenizer
    added = {token for codec in codecs for token in codec.get_added_tokens_decoder()}
    ours, theirs = ({n: text for text, n in codec.get_vocab().items()} for codec in codecs)
    if odd := [n for n in (ours.keys() | theirs.keys()) - added if ours.get(n) != theirs.get(n)]:
        own, other = (
            repr(one[min(odd)]) if min(odd) in one else "absent" for one in (ours, theirs)
        )
        raise UserError(
            f"Their vocabularies differ in {len(odd):,} ordinary tokens: number {min(odd)} "
            f"is {own} in the drafter's and {other} in the model's. Choose one of the same family."
        )
