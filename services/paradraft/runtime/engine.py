"""From settings to an engine, complete with its drafter and its recorder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import torch

from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.generation import PATIENT_TIMEOUT_MS
from paradraft.core.gpus import gpu_number
from paradraft.core.settings.engine import EngineConfig, EngineSettings, Hardware, VllmSettings
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import loading_on_all_threads, open_backend
from paradraft.learning.store import Limits, RecordingSettings
from paradraft.models.source import ModelSource
from paradraft.verifier.interface import Engine
from paradraft.verifier.native.loading import load_engine
from paradraft.verifier.vllm.releases import check_release

log = logging.getLogger(__name__)


@contextmanager
def build_engine(config: EngineConfig, model: ModelSource) -> Iterator[Engine]:
    """Whatever an engine does not need stays unimported, since that would delay every start."""
    log.info("Loading %s.", model.name)
    recording = _prepare_recording(config, model) if config.learn else None
    with ExitStack() as parts:
        build = _build_vllm if config.engine == "vllm" else _build_native
        yield build(config, model, recording, parts)


def _build_native(
    config: EngineConfig, model: ModelSource, recording: RecordingSettings | None, parts: ExitStack
) -> Engine:
    backend, drafter, _ = open_backend(config), None, model.spec
    with loading_on_all_threads(config):
        if config.drafter:  # first, since it is sooner refused
            from paradraft.drafter.loading import load_drafter

            drafter = load_drafter(config.drafter, model, backend)
        engine = load_engine(
            model, fit_to_device(config, model, backend), backend, config.quantization
        )
    log.info(
        "%s runs on %s kernels, up to %d tokens.", model.name, backend.name, engine.max_model_len
    )
    driver = parts.enter_context(closing(engine.driver))
    length, is_probabilistic = (
        config.num_speculative_tokens,
        config.draft_sample_method == "probabilistic",
    )
    if drafter:
        driver.install(
            drafter, config.lookup, fixed_length=length, is_probabilistic=is_probabilistic
        )
    else:
        driver.connect(
            config.drafter_address or "",
            model=model.name,
            fingerprint=model.fingerprint,
            layers=range(model.spec.num_layers + 1),
            device=backend.device,
            lookup=config.lookup,
            timeout_ms=config.draft_timeout_ms,
            transport=config.transport,
            fixed_length=length,
            is_probabilistic=is_probabilistic,
        )
    if recording:
        from paradraft.learning.recorder import TrafficRecorder

        recorder = parts.enter_context(closing(TrafficRecorder(recording)))
        driver.recorder, engine.stats.recording = recorder, recorder.stats
    return engine


def fit_to_device(config: EngineConfig, model: ModelSource, backend: Backend) -> EngineSettings:
    """Its drafter worker may be restarting, so what that needs counts even if it is free now."""
    if backend.device.type == "cpu":
        return config
    from paradraft.runtime.memory_plan import fit_cache

    (free, total), index = torch.cuda.mem_get_info(backend.device), backend.device.index
    free = min(
        free - reserve_for_drafter(config, model).get(index, 0),
        total - reserve_for_drafter(config, model, is_running=False).get(index, 0),
    )
    return fit_cache(config, model, backend, free, config.cache_share)


def _build_vllm(
    config: EngineConfig, model: ModelSource, recording: RecordingSettings | None, parts: ExitStack
) -> Engine:
    from paradraft.verifier.vllm import loading
    from paradraft.verifier.vllm.options import PluginOptions

    address, plugin = config.drafter_address or "", None
    if config.drafter:  # the plugin runs in vLLM's processes, so it must call this one
        from paradraft.drafter.loading import load_drafter
        from paradraft.drafter.worker import serving
        from paradraft.rpc.security import ensure_token

        check_release()
        ensure_token()
        drafter = load_drafter(config.drafter, model, open_backend(config))
        address = parts.enter_context(serving(drafter, "127.0.0.1", 0))
    if address or recording or config.lookup:
        plugin = PluginOptions(
            drafter_address=address,
            lookup=config.lookup,
            draft_timeout_ms=PATIENT_TIMEOUT_MS if config.drafter else config.draft_timeout_ms,
            transport=config.transport,
            recording=recording,
            tap_layers=taps_of_versions(recording.folder, model) if recording else [],
        )
    settings, reserved = config.narrow(VllmSettings), reserve_for_drafter(config, model)
    engine = loading.load_engine(model, settings, plugin, config.num_speculative_tokens, reserved)
    log.info("%s runs on vLLM, up to %d tokens.", model.name, engine.max_model_len)
    return parts.enter_context(closing(engine))


def taps_of_versions(folder: str, model: ModelSource) -> list[int]:
    """vLLM cannot add a tap later, and a version may read others than today's first drafter."""
    from paradraft.drafter.checkpoint import read_config
    from paradraft.learning.folder import Folder

    taps = set[int]()
    for version in Folder(folder).list_versions():
        with suppress(UserError):  # a damaged one is refused when its turn comes
            taps.update(read_config(str(version), model).tap_layers)
    return sorted(taps)


def reserve_for_drafter(
    config: EngineConfig, model: ModelSource, *, is_running: bool = True
) -> dict[int, int]:
    """Bytes, by GPU."""
    if not config.gpu_drafter or (is_running and not config.may_swap_drafter):
        return {}
    from paradraft.runtime.memory_plan import expect_drafter, room_for_drafter

    (source, device), may_swap = config.gpu_drafter, config.may_swap_drafter
    drafter = expect_drafter(model, source, Hardware(device=device), may_be_swapped=may_swap)
    is_running = is_running and source not in WITHOUT_NETWORK
    return {gpu_number(device): room_for_drafter(drafter, is_running=is_running)}


def _prepare_recording(config: EngineConfig, model: ModelSource) -> RecordingSettings | None:
    """The folder has been made. If it is damaged or out of reach now, requests come first."""
    from paradraft.learning.folder import Folder
    from paradraft.learning.recorder import prepare_recording

    folder = Folder(str(config.learn))
    try:
        folder.read()
    except UserError as error:
        log.error("This verifier records nothing: %s", error)
        return None
    return prepare_recording(folder, model, Limits(config.learn_max_disk, config.learn_max_age))
