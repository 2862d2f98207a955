"""Numbered places in a cache: who holds each, and which free ones still hold something of use."""

from collections import OrderedDict
from collections.abc import Iterable


class Slots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._num_holders = [0] * count
        self._empty = [*reversed(range(count))]  # the one that was used last is taken first
        # Those with a key, the oldest first. Passing ones are taken before any that is kept.
        self._passing, self._kept = OrderedDict[int, None](), OrderedDict[int, None]()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}  # a block may be found by a part of it too

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._passing) + len(self._kept)

    def has_room(self, found: Iterable[int], num_new: int) -> bool:
        return num_new + sum(not self._num_holders[slot] for slot in found) <= self.num_free

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def take(self) -> int:
        slot = self._empty.pop() if self._empty else next(iter(self._passing or self._kept))
        for evicted in self._keys.pop(slot, ()):
            del self._by_key[evicted]
        return self.hold(slot)

    def hold(self, slot: int) -> int:
        self._passing.pop(slot, None)
        self._kept.pop(slot, None)
        self._num_holders[slot] += 1
        return slot

    def publish(self, slot: int, key: bytes) -> bool:
        """False if another has that key."""
        if is_new := key not in self._by_key:
            self._by_key[key] = slot
            self._keys.setdefault(slot, []).append(key)
        return is_new

    def release(self, slot: int, *, keep: bool = True) -> None:
        self._num_holders[slot] -= 1
        if self._num_holders[slot]:
            return
        if slot in self._keys:
            (self._kept if keep else self._passing)[slot] = None
        else:
            self._empty.append(slot)

    def demote(self, key: bytes) -> None:
        if (slot := self.find(key)) is not None and slot in self._kept:
            self._passing[slot] = self._kept.pop(slot)
