"""The states of recurrent layers. A text can resume only where one was left as a snapshot.

To take one costs no copy: the text stops writing to its state, and its next pass writes another.
"""

from paradraft.inference.cached_text import CachedText, HeldState
from paradraft.inference.slots import Slots
from paradraft.kernels.backend import BLOCK_SIZE, MAX_UNSETTLED, StateUse


class States:
    def __init__(self, count: int, *, takes_snapshots: bool) -> None:
        self.slots, self._takes_snapshots = Slots(count), takes_snapshots

    def can_resume(self, text: CachedText, length: int) -> bool:
        return bool(self._find(text, length))

    def can_admit(self, text: CachedText, length: int) -> bool:
        return self.slots.has_room(self._find(text, length), 1)

    def admit(self, text: CachedText, length: int) -> None:
        snapshot = next(map(self.slots.hold, self._find(text, length)), None)
        text.state = HeldState(self.slots.take(), snapshot, length)

    def limit(self, text: CachedText, end: int) -> int:
        """So that the pass can settle at the next fork, and a later one where its group parts."""
        assert text.state
        fork = next((fork for fork in text.forks if fork > text.state.num_settled), end)
        is_before_parting = text.num_computed < fork < text.num_shared
        return min(end, fork if is_before_parting else fork + MAX_UNSETTLED)

    def use(self, text: CachedText, start: int, end: int) -> StateUse:
        """Rows beyond the text's tokens are drafts, which are never settled."""
        held, num_certain = text.state, min(end, len(text.tokens))
        assert held
        assert not held.has_run
        stops = [*text.forks, num_certain - num_certain % BLOCK_SIZE] * self._takes_snapshots
        within_reach = range(max(held.num_settled + 1, end - MAX_UNSETTLED), num_certain + 1)
        num_settled = next((stop for stop in stops if stop in within_reach), num_certain)
        use = StateUse(held.source, held.own, start - held.num_settled, end - num_settled)
        held.num_settled, held.has_run = num_settled, True
        return use

    def advance(self, text: CachedText, filled: range) -> None:
        if not ((held := text.state) and held.has_run):
            return
        self._release_snapshot(held)
        held.source, held.has_run = held.own, False
        may_be_sought = held.num_settled % BLOCK_SIZE == 0 or held.num_settled == text.num_shared
        if not (may_be_sought and self._takes_snapshots and self.slots.num_free):
            return
        if self.slots.publish(held.own, key := text.key_of(held.num_settled)):
            self.slots.demote(held.last_snapshot)
            held.last_snapshot = b"" if held.num_settled in text.forks else key
            held.own = self.slots.take()

    def release(self, text: CachedText) -> None:
        if held := text.state:
            self._release_snapshot(held)
            self.slots.release(held.own)
        text.state = None

    def _release_snapshot(self, held: HeldState) -> None:
        if held.source is not None and held.source != held.own:
            self.slots.release(held.source)

    def _find(self, text: CachedText, length: int) -> list[int]:
        found = self.slots.find(text.key_of(length)) if length else None
        return [] if found is None else [found]
