"""A verifier or a drafter in this process. torch loads only once one of them runs."""

import asyncio
import gc
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from paradraft.core.memory import release_free_memory
from paradraft.core.settings.services import DrafterSettings, VerifierSettings
from paradraft.models import open_model

Announce = Callable[[str], None]  # is told the address


def run_verifier(settings: VerifierSettings, announce: Announce) -> None:
    _import_torch()
    from paradraft.runtime.engine import build_engine
    from paradraft.verifier.worker import serve

    model = open_model(settings.model, settings.lora)
    with ExitStack() as stack:
        if settings.learn and not settings.is_supervised:
            from paradraft.learning.folder import holding_folder

            stack.enter_context(holding_folder(settings.learn, alone=False))
        engine = stack.enter_context(build_engine(settings, model))
        asyncio.run(serve(model, engine, settings, partial(_settle, announce)))


def run_drafter(settings: DrafterSettings, announce: Announce) -> None:
    _import_torch()
    from paradraft.drafter.loading import load_drafter
    from paradraft.drafter.worker import serving
    from paradraft.kernels.hardware import loading_on_all_threads, open_backend

    model, backend = open_model(settings.model, settings.lora), open_backend(settings)
    with loading_on_all_threads(settings):
        drafter = load_drafter(settings.drafter, model, backend)
    with serving(drafter, settings.host, settings.port, settings.version, settings) as address:
        del drafter  # so that a swap frees it
        _settle(announce, address)
        while True:
            time.sleep(0.1)  # a signal that another thread took is handled only on waking


def _import_torch() -> None:
    """Collections would take a fifth of that time, and find next to nothing."""
    gc.disable()
    import_module("torch")
    gc.freeze()
    gc.enable()


def _settle(announce: Announce, address: str) -> None:
    gc.freeze()  # or a collection would walk all of torch's objects in the middle of a stream
    release_free_memory()
    announce(address)
