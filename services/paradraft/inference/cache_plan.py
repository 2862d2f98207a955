"""How a cache's bytes are divided between blocks, sliding layers' blocks and recurrent states."""

from paradraft.inference.windows import count_window_blocks
from paradraft.kernels.backend import Backend, Capacity, blocks_for
from paradraft.models.spec import ModelSpec

USUAL_BLOCKS = 32  # of a further sequence
STATES_PER_SEQUENCE = 3  # its own, and snapshots of its prompt and of its answer
MIN_COMPANY, MAX_COMPANY_BYTES = 7, 2 * 2**30  # further sequences that it tries to have room for


class CachePlan:
    """For one sequence of full length, and as many others of a usual length as then fit."""

    def __init__(self, spec: ModelSpec, backend: Backend, length: int, max_rows: int = 0) -> None:
        self.length = length
        self.unit_bytes = units = backend.unit_bytes(spec)
        window = min(blocks_for(length), count_window_blocks(spec.cached_window, max_rows))
        self._one = Capacity(
            blocks_for(length), window * bool(spec.cached_window), bool(units.states)
        )
        self.min_bytes = self._one.count_bytes(units)
        self._alone_bytes = self._with_company(0).count_bytes(units)
        self._companion_bytes = self._with_company(1).count_bytes(units) - self._alone_bytes

    @property
    def wanted_bytes(self) -> int:
        """Blocks are shared by any number of short sequences, but windows and states are not."""
        each = self._companion_bytes
        return self.min_bytes + max(each, min(MIN_COMPANY * each, MAX_COMPANY_BYTES))

    def divide(self, budget: int, *, may_shorten: bool) -> Capacity:
        """If it `may_shorten` the longest sequence, company can have up to half of the budget."""
        spare, count = budget - self.min_bytes, 0
        if each := self._companion_bytes:
            half = budget // 2 - self._alone_bytes
            urgent = min(MIN_COMPANY, max(spare, half * may_shorten) // each)
            count = max(0, urgent, spare // (each + USUAL_BLOCKS * self.unit_bytes.blocks))
        bounded = self._with_company(count)
        if (rest := budget - bounded.count_bytes(self.unit_bytes)) < 0:
            return bounded
        if not self.unit_bytes.blocks:  # they then only number the hidden states that are kept
            return bounded._replace(blocks=self._one.blocks + count * USUAL_BLOCKS)
        return bounded._replace(blocks=rest // self.unit_bytes.blocks)

    def _with_company(self, count: int) -> Capacity:
        """Without the ordinary blocks."""
        _, window, has_state = self._one
        return Capacity(0, (1 + count) * window, has_state * (1 + STATES_PER_SEQUENCE * count))
