"""How many rows of a prompt fit a step, going by what the latest steps took."""

import math
from collections.abc import Sequence

from paradraft.models.sizes import count_all_weights, count_products_per_key, count_weights
from paradraft.models.spec import ModelSpec
from paradraft.verifier.native.chunk import Chunk

USUAL_GAPS, MIN_GAP_SECONDS = 6, 0.05  # between a stream's tokens, unless a flag says otherwise
# While no stream waits, a step should repay reading the weights, yet soon let a newcomer in.
IDLE_READINGS, MIN_IDLE_SECONDS, MAX_IDLE_SECONDS = 12, 0.4, 4.0
MIN_ROWS = 4  # so that prompts move on, whatever the bound
KEYS_IN_ROWS = 2  # reading a context from memory takes as long as so many rows' arithmetic on it


class Products:
    """Counts a chunk's multiplications."""

    def __init__(self, spec: ModelSpec) -> None:
        self.per_row, self._per_key = count_weights(spec), count_products_per_key(spec)

    def of(self, chunk: Chunk) -> float:
        num_rows, num_keys = chunk.num_rows, (chunk.start + chunk.end) / 2
        return num_rows * self.per_row + (num_rows + KEYS_IN_ROWS) * num_keys * self._per_key

    def rows_within(self, products: float, start: int) -> int:
        spare = max(0, products - KEYS_IN_ROWS * start * self._per_key)
        most = spare / (self.per_row + start * self._per_key)
        return int(spare / (self.per_row + (start + most / 2) * self._per_key))


class Allowance:
    """What prompts may add to one step, in products. It shrinks once someone awaits a token."""

    def __init__(self, products: Products, usual: float, if_awaited: float) -> None:
        self._products, self._limit, self._if_awaited = products, usual, if_awaited
        self._spent = 0.0

    def count_rows(self, start: int) -> int:
        """Of a prompt that goes on from there."""
        num_rows = self._products.rows_within(self._limit - self._spent, start)
        return num_rows if self._spent else max(num_rows, MIN_ROWS)

    def spend(self, chunk: Chunk) -> None:
        self._spent += self._products.of(chunk)
        if chunk.num_draws:
            self._limit = self._if_awaited


class Pace:
    """A step takes as long as reading the weights or as its products, whichever is longer."""

    def __init__(self, spec: ModelSpec, reading_seconds: float, gap_seconds: float | None) -> None:
        self._products = Products(spec)
        self._spread = count_all_weights(spec) / self._products.per_row  # a prompt has every expert
        self._reading_seconds, self._gap_seconds = reading_seconds, gap_seconds
        self._product_seconds = reading_seconds / self._products.per_row

    def allow(self, decoding: Sequence[Chunk]) -> Allowance:
        rate, reading = max(self._product_seconds, 1e-18), self._reading_seconds
        busy = rate * sum(map(self._products.of, decoding))
        idle = min(max(MIN_IDLE_SECONDS, IDLE_READINGS * self._spread * reading), MAX_IDLE_SECONDS)
        gap = min(max(MIN_GAP_SECONDS, USUAL_GAPS * max(reading, busy)), busy + idle)
        gap = self._gap_seconds or gap
        usual = gap - busy if decoding else max(gap, idle)
        return Allowance(self._products, usual / rate, (gap - busy) / rate)

    def observe(self, chunks: Sequence[Chunk], seconds: float) -> None:
        self._reading_seconds = min(self._reading_seconds, seconds)
        if not all(chunk.is_decoding for chunk in chunks):
            old, new = self._product_seconds, seconds / sum(map(self._products.of, chunks))
            is_slower = new > old and seconds > 2 * self._reading_seconds  # and not just reading
            self._product_seconds = math.sqrt(old * new) if is_slower else min(old, new)
