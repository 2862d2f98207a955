"""From the verifier's flags to a loaded engine."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from paradraft.cli import learning, options
from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.generation import DEFAULT_DRAFT_TIMEOUT_MS
from paradraft.core.gpus import gpu_number
from paradraft.learning.store import RecordingSettings
from paradraft.models import open_model
from paradraft.models.source import ModelSource

if TYPE_CHECKING:
    from paradraft.kernels.hardware import Hardware
    from paradraft.plan import budget
    from paradraft.verifier.interface import Engine
    from paradraft.verifier.native.engine import NativeEngine
    from paradraft.verifier.vllm.loading import VllmSettings

log = logging.getLogger(__name__)


def check_flags(args: Namespace, *, native_only: tuple[str, ...] = ()) -> None:
    other, names = (
        ("native", native_only) if args.engine == "vllm" else ("vllm", options.VLLM_FLAGS)
    )
    if given := options.given(args, names):
        raise UserError(f"{options.flag(min(given))} needs --engine {other}.")


def vllm_settings(args: Namespace) -> "VllmSettings":
    from paradraft.verifier.vllm.loading import VllmSettings

    names = tuple(name for name in options.VLLM_FLAGS + options.ENGINE_FLAGS if name in args)
    return VllmSettings(**options.given(args, names))


@contextmanager
def open_engine(args: Namespace) -> Iterator["Engine"]:
    from paradraft.learning.recorder import TrafficRecorder

    recording = _prepare_recording(args) if args.learn else None
    if args.engine != "vllm":
        native = _load_native(args)
        if recording:
            native.driver.recorder = recorder = TrafficRecorder(recording)
            native.stats.recording = recorder.stats
        yield native
        return
    from paradraft.verifier.vllm.loading import load_engine
    from paradraft.verifier.vllm.options import PluginOptions

    plugin = None
    if args.drafter_address or recording or not args.no_lookup:
        given = options.given(args, ("drafter_address", "draft_timeout_ms", "transport"))
        plugin = PluginOptions(lookup=not args.no_lookup, recording=recording, **given)
    settings, reserved = vllm_settings(args), _reserve_for_swaps(args)
    engine = load_engine(
        open_model(args.model), settings, plugin, args.num_speculative_tokens, reserved
    )
    with closing(engine):
        log.info("%s runs on vLLM, up to %d tokens.", args.model, engine.max_model_len)
        yield engine


def _reserve_for_swaps(args: Namespace) -> dict[int, int]:
    from paradraft.kernels.hardware import Hardware
    from paradraft.plan.budget import room_for_swaps

    if not args.swap_room:
        return {}
    source, device = args.swap_room
    drafter = expect_drafter(
        open_model(args.model), source, Hardware(device=device), may_be_swapped=True
    )
    room = room_for_swaps(drafter, is_running=DrafterChoice(source).is_neural)
    return {gpu_number(device): room}


def expect_drafter(
    model: ModelSource, source: str, hardware: "Hardware", *, may_be_swapped: bool
) -> "budget.Drafter":
    """In place of lookup, the largest that --learn may make."""
    from paradraft.drafter.checkpoint import read_config
    from paradraft.plan import budget
    from paradraft.training.design import Shape, design_config

    if DrafterChoice(source).is_neural:
        config = read_config(source, model)
    else:
        config = design_config(Shape(algorithm="dspark"), model.dimensions)
    return budget.Drafter(config, model, hardware, may_be_swapped)


def _prepare_recording(args: Namespace) -> RecordingSettings | None:
    """The folder has been made. If it is damaged or out of reach now, requests come first."""
    from paradraft.learning.folder import Folder
    from paradraft.learning.recorder import prepare_recording

    folder = Folder(args.learn)
    try:
        folder.read()
    except UserError as error:
        log.error("This verifier records nothing: %s", error)
        return None
    return prepare_recording(folder, open_model(args.model), learning.limits(args))


def _load_native(args: Namespace) -> "NativeEngine":
    from paradraft.kernels.hardware import open_backend
    from paradraft.verifier.native.loading import EngineSettings, load_engine

    backend = open_backend(options.hardware(args))
    settings = EngineSettings(**options.given(args, options.ENGINE_FLAGS))
    engine = load_engine(open_model(args.model), settings, backend)
    log.info(
        "%s runs on %s kernels, up to %d tokens.", args.model, backend.name, engine.max_model_len
    )
    _speculate(args, engine)
    return engine


def _speculate(args: Namespace, engine: "NativeEngine") -> None:
    from paradraft.drafter.local import LocalDrafter

    model, lookup, length = engine.model, not args.no_lookup, args.num_speculative_tokens
    is_probabilistic = args.draft_sample_method == "probabilistic"
    if args.drafter:
        drafter = LocalDrafter(args.drafter, open_model(args.model), model.backend)
        engine.driver.install(
            drafter, lookup, fixed_length=length, is_probabilistic=is_probabilistic
        )
        return
    engine.driver.connect(
        args.drafter_address or "",
        model=args.model,
        fingerprint=model.fingerprint,
        layers=range(model.config.num_layers + 1),
        device=model.backend.device,
        lookup=lookup,
        timeout_ms=args.draft_timeout_ms or DEFAULT_DRAFT_TIMEOUT_MS,
        transport=args.transport or "auto",
        fixed_length=length,
        is_probabilistic=is_probabilistic,
    )
