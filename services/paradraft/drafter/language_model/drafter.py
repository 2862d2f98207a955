"""It taps no layer, so it reads the text itself: a turn's worth a round, until it has caught up."""

import logging
import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from torch import Tensor

from paradraft.core.deployment import SELF
from paradraft.core.errors import UserError
from paradraft.core.sampling import Draw
from paradraft.drafter.calls import check_lengths, list_sequences
from paradraft.drafter.language_model import confidence
from paradraft.drafter.language_model.chain import Chain
from paradraft.drafter.language_model.readings import Reading, Readings
from paradraft.drafter.language_model.speed import TURNS_IN_A_DEADLINE, Speed
from paradraft.drafter.sampler import describe_distribution
from paradraft.inference.cache_plan import CachePlan
from paradraft.inference.model import LanguageModel
from paradraft.inference.timing import time_step
from paradraft.kernels.backend import BLOCK_SIZE, Backend, Capacity, Span
from paradraft.kernels.cpu.backend import CBackend
from paradraft.models.draft_models import choose_rounding, open_draft_model
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import ModelWeights
from paradraft.speculation.interface import NO_DRAFT, Context, Draft, DrafterSpec, DraftRequest

log = logging.getLogger(__name__)

NUM_DRAFTS = 12
FEW_ROWS = 4  # which are read within a draft's first pass
CACHED_SEQUENCES = 128  # of full length, if they fit these bytes
MAX_CACHE_BYTES = {"cpu": 2**30, "cuda": 2 * 2**30}


def prepare(source: str, model: ModelSource, backend: Backend) -> tuple[ModelSource, str | None]:
    """The model that drafts, and its --quantization. It loads no weights."""
    small = open_draft_model(source, model)
    if isinstance(backend, CBackend):
        return small, choose_rounding(small, model)
    if source == SELF:
        raise UserError("--drafter self needs the 4-bit C kernels, which run only on a CPU.")
    return small, None


def describe(small: ModelSource, rounding: str | None) -> ModelSpec:
    """Its passes have no bound on their rows, so sliding layers keep all their blocks."""
    return replace(small.served_spec(rounding), cached_window=0)


def size_cache(spec: ModelSpec, backend: Backend) -> Capacity:
    plan = CachePlan(spec, backend, spec.max_length)
    budget = min(CACHED_SEQUENCES * plan.min_bytes, MAX_CACHE_BYTES[backend.device.type])
    return plan.divide(budget, may_shorten=True)


class ModelDrafter:
    is_available, num_misses, pass_seconds, reading_seconds = True, 0, 0.0, 0.0
    reads_beside = False

    def __init__(self, source: str, model: ModelSource, backend: Backend) -> None:
        small, rounding = prepare(source, model, backend)
        spec, weights = describe(small, rounding), ModelWeights(small, rounding)
        self.source, self.model, self.device = source, model, backend.device
        self.model_fingerprint = model.fingerprint
        self._small = LanguageModel(weights, spec, backend, size_cache(spec, backend))
        self.readings = Readings(self._small.capacity, spec.max_length)
        is_copy = small.norms_fingerprint == model.norms_fingerprint
        self._sharpness = (
            confidence.SHARPNESS_OF_A_COPY if is_copy else confidence.SHARPNESS_OF_A_SIBLING
        )
        one, block = (min(time_step(self._small, n) for _ in range(2)) for n in (1, BLOCK_SIZE))
        self._speed = Speed(one, block / BLOCK_SIZE)
        patience = TURNS_IN_A_DEADLINE * self._speed.turn_seconds
        self.spec = DrafterSpec(0, (), NUM_DRAFTS, model.dimensions.max_positions, patience)
        log.info(
            "The drafter is the language model %s, in %s.", small.name, rounding or "its own type"
        )
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self.readings.clear()
        self.spec = replace(self.spec, epoch=secrets.randbits(64))

    def extend(self, contexts: Sequence[Context]) -> None:
        for context in contexts:
            self.readings.append(context)

    def await_backlog(self) -> None:
        pass

    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        check_lengths(requests)
        busy = list_sequences([request.context for request in requests])
        chains = [Chain(request, self.readings.append(request.context)) for request in requests]
        self.reading_seconds = 0
        with self._small.backend.working():
            ready = self._catch_up(chains, busy)
            caught_up = time.perf_counter()
            while going := [chain for chain in ready if chain.goes_on]:
                self._run_pass(going)
                if time.perf_counter() - caught_up > self._speed.turn_seconds:
                    break
        self.pass_seconds = time.perf_counter() - caught_up
        return [chain.draft if chain in ready else NO_DRAFT for chain in chains]

    def release(self, sequence_id: int) -> None:
        self.readings.release(sequence_id)

    def _catch_up(self, chains: list[Chain], busy: set[int]) -> list[Chain]:
        """Those that can draft now, and no more of them than a turn can run."""
        ready: list[Chain] = []
        seconds = min((chain.request.turn_seconds for chain in chains), default=math.inf)
        rows_to_read, rows_to_draft = map(self._speed.rows_in_a_turn, (seconds, math.inf))
        for chain in chains:
            reading, worth = chain.reading, self._speed.rows_within(chain.request.reading_allowance)
            has_turn = rows_to_read or reading.num_uncomputed <= FEW_ROWS
            if not (has_turn and self.readings.make_room(reading, max(FEW_ROWS, worth), busy)):
                continue
            if reading.num_uncomputed > FEW_ROWS:
                num_rows = min(rows_to_read, reading.num_uncomputed - 1)
                self._read(reading, num_rows)
                rows_to_read -= num_rows
            if reading.num_uncomputed <= min(FEW_ROWS, rows_to_draft):
                ready.append(chain)
                rows_to_draft -= reading.num_uncomputed
        return ready

    def _read(self, reading: Reading, num_rows: int) -> None:
        start, began = reading.num_computed, time.perf_counter()
        span = self.readings.pool.begin_pass(reading, start, num_rows, num_unread=num_rows - 1)
        states = self._forward(reading.tokens[start : start + num_rows], [span])
        states[-1, 0].item()  # awaits a GPU
        self.reading_seconds += (seconds := time.perf_counter() - began)
        self._speed.observe(num_rows, seconds)
        self.readings.advance(reading, num_rows)

    def _run_pass(self, chains: list[Chain]) -> None:
        began, backend = time.perf_counter(), self._small.backend
        guesses = [one.look_up(self._speed.row_price) if len(chains) == 1 else () for one in chains]
        tokens, spans, draws, drawing_rows = list[int](), [], list[Draw](), list[int]()
        for chain, guess in zip(chains, guesses, strict=True):
            own_tokens, span, own_draws = chain.next_rows(guess, self.readings.pool)
            tokens += own_tokens
            spans.append(span)
            draws += own_draws
            drawing_rows += range(len(tokens) - len(own_draws), len(tokens))
        states = backend.look_up(self._forward(tokens, spans), drawing_rows)
        logits = self._small.logits(states)[:, : self.model.dimensions.vocab_size].contiguous()
        drawn = backend.sample(logits, draws)
        chances = confidence.rate_draws(logits, drawn, draws, self._sharpness)

        results = enumerate(zip(drawn.tolist(), chances, strict=True))
        for chain, guess in zip(chains, guesses, strict=True):
            self.readings.advance(chain.reading, chain.reading.num_uncomputed)
            own = list(islice(results, 1 + len(guess)))
            for (row, (token, chance)), guessed in zip(own, [*guess, None], strict=True):
                distribution = None
                if chain.request.wants_distributions:  # its chance must not depend on the token
                    (odds,) = backend.probabilities(logits[row : row + 1], [draws[row]])
                    distribution, chance = describe_distribution(odds), float(odds.max())
                chain.add(token, chance, distribution)
                if token != guessed:
                    break
        self._speed.observe(len(tokens), time.perf_counter() - began)

    def _forward(self, tokens: Sequence[int], spans: Sequence[Span]) -> Tensor:
        """The model may have special tokens that the drafter lacks."""
        size = self._small.config.vocab_size
        return self._small.forward([token if token < size else 0 for token in tokens], spans)[0]
