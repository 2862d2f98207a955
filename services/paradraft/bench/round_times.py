"""What a draft round costs, by the number of drafts.

The rounds are real ones, between a verifier's steps, so the drafter finds the caches as cold as it
does in a server. It runs in this process, which leaves out the hop.
"""

import time
from collections.abc import Sequence
from itertools import cycle, islice, product
from statistics import median

from tqdm import tqdm

from paradraft.bench.report import RoundTimes
from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_DRAFT_TOKENS, Request
from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.drafter.local import LocalDrafter
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend
from paradraft.models.source import ModelSource
from paradraft.speculation.interface import Draft, DraftRequest
from paradraft.text.prompt_files import Chat
from paradraft.text.served_model import ServedModel
from paradraft.verifier.native.engine import NativeEngine
from paradraft.verifier.native.loading import load_engine

NUM_PROMPTS = 5
ROUNDS_PER_PROMPT = 8
USUAL_LENGTHS = (1, 2, 3, 4, 6, 8)  # and the drafters' own blocks
_ROOM = (ROUNDS_PER_PROMPT + 1) * (MAX_DRAFT_TOKENS + 1)  # so that no draft is cut short


class _TimedDrafter(LocalDrafter):
    def __init__(self, source: str, model: ModelSource, backend: Backend) -> None:
        super().__init__(source, model, backend)
        self.milliseconds: list[float] = []

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        began = time.perf_counter()
        drafts = super().draft(requests)
        self.milliseconds.append(1000 * (time.perf_counter() - began))
        return drafts


def time_rounds(
    model: ModelSource,
    sources: Sequence[str],
    chats: Sequence[Chat],
    hardware: Hardware,
    quantization: str | None,
) -> RoundTimes:
    """Medians, with every drafter and length taking its turn on each prompt."""
    backend, served = open_backend(hardware), ServedModel(model)
    engine = load_engine(model, EngineSettings(), backend, quantization)
    if engine.max_model_len <= _ROOM:
        raise UserError(f"Timing draft rounds needs a context of over {_ROOM} tokens.")
    drafters = {source: _TimedDrafter(source, model, backend) for source in sources}
    lengths = sorted({*USUAL_LENGTHS, *(drafter.spec.block_size for drafter in drafters.values())})
    samples = {source: {length: list[float]() for length in lengths} for source in drafters}
    taps_differ = len({drafter.spec.tap_layers for drafter in drafters.values()}) > 1

    turns = product(islice(cycle(chats), NUM_PROMPTS), lengths, drafters)
    for number, (chat, length, source) in enumerate(
        tqdm([*turns], "Rounds", leave=False, disable=None)
    ):
        prompt = served.encode_chat(chat)[: engine.max_model_len - _ROOM]
        # A cached prefix has lost its states when the drafters tap different layers.
        salt = str(number) if taps_differ else ""
        request = Request(prompt=prompt, max_tokens=_ROOM, ignore_eos=True, cache_salt=salt)
        samples[source][length] += _run_rounds(engine, drafters[source], length, number, request)
    return {source: {n: median(times[n]) for n in times} for source, times in samples.items()}


def _run_rounds(
    engine: NativeEngine, drafter: _TimedDrafter, length: int, sequence_id: int, request: Request
) -> list[float]:
    drafter.milliseconds = []
    engine.driver.install(drafter, use_lookup=False, fixed_length=length)
    engine.add(sequence_id, request)
    while engine.num_unfinished and len(drafter.milliseconds) <= ROUNDS_PER_PROMPT:
        engine.step(lambda outputs: None)
    engine.remove(sequence_id)
    return drafter.milliseconds[1:]  # the first comes straight after the prompt's states
