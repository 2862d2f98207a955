"""Who holds which KV block, and which released blocks still hold a reusable prefix."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import sha256

from paradraft.kernels.backend import BLOCK_SIZE, blocks_for


@dataclass(eq=False, kw_only=True)
class CachedText:
    tokens: list[int]
    cache_salt: str = ""  # only texts with the same salt share blocks
    num_computed: int = 0  # leading tokens whose keys and values are in `blocks`
    blocks: "array[int]" = field(default_factory=lambda: array("q"))  # which is quick to upload
    block_hashes: list[bytes] = field(default_factory=list)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_skippable(self) -> int:
        """Leading tokens whose logits are not needed."""
        return len(self.tokens) - 1


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_holders = [0] * num_blocks
        self._free = OrderedDict.fromkeys(range(num_blocks))  # the next to be taken comes first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def admit(self, sequence: CachedText) -> bool:
        """Gives a sequence its cached prefix and blocks for the rest, or nothing."""
        cached = self.find_prefix(sequence)
        num_revived = sum(block in self._free for block in cached)
        if blocks_for(len(sequence.tokens)) - len(cached) > self.num_free - num_revived:
            return False
        for block in cached:
            self._hold(sequence, block)
        sequence.num_computed = len(cached) * BLOCK_SIZE
        return self.grow(sequence, len(sequence.tokens))

    def grow(self, sequence: CachedText, num_tokens: int) -> bool:
        """Makes room for `num_tokens` in all, or changes nothing."""
        num_needed = blocks_for(num_tokens) - len(sequence.blocks)
        if num_needed > self.num_free:
            return False
        for _ in range(num_needed):
            block = next(iter(self._free))
            if evicted := self._hash_by_block.pop(block, None):
                del self._block_by_hash[evicted]
            self._hold(sequence, block)
        return True

    def publish(self, sequence: CachedText, previously_computed: int) -> None:
        """Offers the blocks that committed tokens have just filled to later requests."""
        for index in range(previously_computed // BLOCK_SIZE, sequence.num_computed // BLOCK_SIZE):
            block, block_hash = sequence.blocks[index], _hash_of(sequence, index)
            if self._block_by_hash.setdefault(block_hash, block) == block:
                self._hash_by_block[block] = block_hash

    def release(self, sequence: CachedText) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix is evicted from its end
            self._num_holders[block] -= 1
            if self._num_holders[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_by_block)
        sequence.blocks = array("q")
        sequence.num_computed = 0

    def find_prefix(self, sequence: CachedText) -> list[int]:
        cached = []
        for index in range(sequence.num_skippable // BLOCK_SIZE):
            block = self._block_by_hash.get(_hash_of(sequence, index))
            if block is None:
                break
            cached.append(block)
        return cached

    def _hold(self, sequence: CachedText, block: int) -> None:
        self._free.pop(block, None)
        self._num_holders[block] += 1
        sequence.blocks.append(block)


def _hash_of(sequence: CachedText, index: int) -> bytes:
    """Stands for the salt and every token up to the end of the block."""
    hashes = sequence.block_hashes
    while len(hashes) <= index:
        parent = hashes[-1] if hashes else sha256(sequence.cache_salt.encode()).digest()
        start = len(hashes) * BLOCK_SIZE
        tokens = array("i", sequence.tokens[start : start + BLOCK_SIZE])
        hashes.append(sha256(parent + tokens.tobytes()).digest())
    return hashes[index]
