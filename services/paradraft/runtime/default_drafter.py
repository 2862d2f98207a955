"""The drafter of a model for which the user names none: the best that needs no download."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from paradraft.core.deployment import MTP, SELF
from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.core.memory import count_free_bytes
from paradraft.core.settings.base import Settings
from paradraft.core.settings.engine import (
    CACHE_BYTES_PER_NUMBER,
    DEFAULT_MODEL,
    EngineConfig,
    EngineSettings,
    Hardware,
)
from paradraft.core.settings.prompts import BatchSettings
from paradraft.core.settings.services import Placement, ReplicaSettings
from paradraft.drafter.config import Origin
from paradraft.kernels.cpu.balance import time_rows_over_one
from paradraft.kernels.cpu.library import available_instruction_sets
from paradraft.models import open_model
from paradraft.models.draft_models import choose_rounding, has_mtp_head, open_draft_model
from paradraft.models.gguf.finding import is_gguf
from paradraft.models.hub import BUNDLED, BUNDLED_FOLDER, is_downloaded
from paradraft.models.relatives import list_siblings
from paradraft.models.sizes import (
    ModelSize,
    count_held_bytes,
    count_step_bytes,
    count_weights,
)
from paradraft.models.source import ModelSource

log = logging.getLogger(__name__)

GIB = 2**30
MIN_WEIGHTS_FOR_SELF = 10**9  # with fewer, Python and the hop take what the copy saves
ROWS_OF_A_STEP, MAX_COST_FOR_SELF = 6, 2.0  # in one-row steps. Beyond it, lookup is faster
MAX_SIBLING_SHARE = 0.2  # of the bytes that the model's step reads
WORKING_BYTES = 5 * GIB // 2  # of the processes, with the drafter's cache


class Default(NamedTuple):
    source: str
    reason: str


def choose_drafter(settings: Settings) -> str:
    """The user's, or else the default, which is explained in the log."""
    if named := settings.narrow(EngineConfig).drafter:
        return named
    source, reason = default_drafter(settings)
    log.info("The drafter is %s, because %s.", source, reason)
    return source


def default_drafter(settings: Settings) -> Default:
    config = settings.narrow(EngineConfig)
    if config.learn and (earlier := _find_earlier_start(config.learn)):
        return Default(earlier, "the --learn folder goes on from there")
    if _is_default_model(config.model):
        return Default(BUNDLED, "it was trained for this model")
    if config.learn:
        return Default("lookup", "--learn will train a drafter")
    if isinstance(settings, BatchSettings):
        return Default("lookup", "a batch leaves no spare compute for a larger one")
    open_once = cache(lambda: open_model(config.model))  # a GGUF's header has a whole tokenizer
    with suppress(UserError):
        may_download = not settings.narrow(Placement).dry_run
        if config.engine == "native" and has_mtp_head(open_once(), may_download=may_download):
            return Default(MTP, "the model has a head for drafting")
    if not _has_small_kernels(settings):
        return Default("lookup", "no other has been timed there. `paradraft tune` compares them")
    reason = "no other would pay without a download. `paradraft tune` suggests some"
    with suppress(UserError):  # whoever loads the model says what is wrong with it
        model = open_once()
        for default, small in _list_free_drafters(model, config.quantization):
            obstacle = _why_no_room(settings, model, small)
            if default.source == SELF and _fits_lookup(settings):
                obstacle = obstacle or _why_too_slow(settings.narrow(Hardware))
            if not obstacle:
                return default
            reason = f"with {default.source} {obstacle}"
    return Default("lookup", reason)


def why_not_self(settings: Settings, model: ModelSource) -> str:
    """Empty if it could run, whether or not it would pay."""
    if model.is_quantized or settings.narrow(EngineConfig).quantization:
        return "the model is already rounded"
    if not _has_small_kernels(settings):
        return "it needs the native engine's C kernels"
    return _why_no_room(settings, model, model)


def _list_free_drafters(
    model: ModelSource, quantization: str | None
) -> Iterator[tuple[Default, ModelSource]]:
    """The best first."""
    for name in filter(is_downloaded, list_siblings(model)):
        with suppress(UserError):
            small = open_draft_model(name, model)
            limit = MAX_SIBLING_SHARE * count_step_bytes(model, quantization)
            if count_step_bytes(small, "q8_0") <= limit:
                yield Default(name, "it is a smaller model of the family, and is downloaded"), small
    if (
        not (model.is_quantized or quantization)
        and count_weights(model.spec) >= MIN_WEIGHTS_FOR_SELF
    ):
        yield Default(SELF, "a 4-bit copy of the model fits in memory beside it"), model


def _why_no_room(settings: Settings, model: ModelSource, small: ModelSource) -> str:
    config = settings.narrow(EngineConfig)
    weights = count_held_bytes(model, config.quantization)
    weights += count_held_bytes(small, choose_rounding(small, model))
    dtype = model.served_spec(config.quantization, None, config.kv_cache_dtype).cache_dtype
    length = config.max_model_len or model.dimensions.max_positions
    sequence = ModelSize(model).kv_bytes(length, value_bytes=CACHE_BYTES_PER_NUMBER[dtype])
    cache = settings.narrow(EngineSettings).choose_cache_bytes(sequence)
    needed = settings.narrow(Placement).replicas * (weights + cache + WORKING_BYTES)
    if needed <= (free := count_free_bytes()):
        return ""
    return f"it would take {needed / GIB:.1f} GiB, and {free / GIB:.1f} are free"


def _fits_lookup(settings: Settings) -> bool:
    """A timing must not decide whether the user's flags are refused."""
    try:
        settings.narrow(ReplicaSettings).check_drafter("lookup")
    except UserError:
        return False
    return True


def _why_too_slow(hardware: Hardware) -> str:
    """The copy saves reading weights, but adds arithmetic."""
    available = available_instruction_sets()
    kernels = hardware.kernels if hardware.kernels in available else available[0]
    cost = time_rows_over_one(ROWS_OF_A_STEP, kernels, hardware.num_threads)
    if cost <= MAX_COST_FOR_SELF:
        return ""
    return f"this CPU would lack arithmetic: {ROWS_OF_A_STEP} rows take {cost:.1f} times one"


def _has_small_kernels(settings: Settings) -> bool:
    """And in this machine's memory, which is all that can be looked at."""
    replica = settings.narrow(ReplicaSettings)
    return (
        (replica.engine, replica.device, replica.drafter_device or "cpu")
        == ("native", "cpu", "cpu")
        and replica.kernels != "torch"
        and bool(available_instruction_sets())
        and not settings.narrow(Placement).ray_address
    )


def _find_earlier_start(path: str) -> str:
    """Another --drafter than at the last start would set aside what has been learned."""
    from paradraft.learning.folder import Folder

    with suppress(UserError):
        ledger = (folder := Folder(path)).read()
        if ledger.current:
            first = Path(source := folder.source_of(ledger.started_with))
            is_gone = first.is_absolute() and not first.exists()
            return folder.source_of(ledger.serving) if is_gone else source
    return ""


def _is_default_model(name: str) -> bool:
    """A copy of it is known by its weights, so a fine-tune is not taken for it."""
    if not (Path(name).exists() or is_gguf(name)):
        return name == DEFAULT_MODEL
    config = read_json(BUNDLED_FOLDER / "config.json")
    made_for = Origin(
        fingerprint=config["paradraft_verifier_fingerprint"],
        layers_fingerprint=config["paradraft_verifier_layers_fingerprint"],
        norms_fingerprint=config["paradraft_verifier_norms_fingerprint"],
    )
    with suppress(UserError):
        return made_for.is_of(open_model(name))
    return False
