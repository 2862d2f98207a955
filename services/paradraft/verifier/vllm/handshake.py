"""vLLM fixes its taps as it loads the model, so the drafter must be asked before that."""

import logging
import time
from contextlib import closing
from dataclasses import replace

from paradraft.models.dimensions import read_dimensions
from paradraft.models.hub import find_model
from paradraft.models.weights import read_fingerprint
from paradraft.speculation.interface import DrafterSpec
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.verifier.vllm.options import PluginOptions

log = logging.getLogger(__name__)


def learn_taps(options: PluginOptions, model: str) -> tuple[PluginOptions, DrafterSpec | None]:
    """Waits for the drafter, unless there is none or its taps are known."""
    if not options.drafter_address or any(options.fingerprint):
        return options, None
    folder = find_model(model, weights=True)
    fingerprint = read_fingerprint(folder)
    drafter = RemoteDrafter(
        options.drafter_address,
        model=model,
        fingerprint=fingerprint,
        layers=range(read_dimensions(folder).num_layers + 1),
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
    return replace(options, tap_layers=list(spec.tap_layers), fingerprint=fingerprint), spec
