"""vLLM fixes its taps as it loads the model, so the drafter must be asked before that."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from paradraft.models.source import ModelSource
from paradraft.speculation.interface import DrafterSpec
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.verifier.vllm.options import PluginOptions

log = logging.getLogger(__name__)


def learn_taps(
    options: PluginOptions, model: ModelSource
) -> tuple[PluginOptions, DrafterSpec | None]:
    """Waits for the drafter, unless there is none or its taps are known."""
    if not options.lacks_taps:
        return options, None
    fingerprint = model.fingerprint
    drafter = RemoteDrafter(
        options.drafter_address,
        model=model.name,
        fingerprint=fingerprint,
        layers=range(model.dimensions.num_layers + 1),
        round_seconds=0,
        transport="grpc",
    )
    with closing(drafter):
        if not (spec := drafter.try_handshake()):
            log.warning(
                "Waiting for the drafter at %s, to learn its taps.", options.drafter_address
            )
        while not spec:
            time.sleep(0.5)
            spec = drafter.try_handshake()
    taps = sorted({*options.tap_layers, *spec.tap_layers})
    return replace(options, tap_layers=taps, fingerprint=fingerprint), spec
