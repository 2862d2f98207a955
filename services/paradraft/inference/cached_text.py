"""A text, and what it holds of a model's cache."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from paradraft.kernels.backend import BLOCK_SIZE


@dataclass
class HeldState:
    own: int  # which the next pass writes
    source: int | None  # which it reads: the same, a snapshot, or none yet
    num_settled: int  # tokens that have entered the source
    has_run: bool = False  # since the pool was last told
    last_snapshot: bytes = b""  # of those that only mark its progress


@dataclass(eq=False, kw_only=True)
class CachedText:
    tokens: list[int]
    cache_salt: str = ""  # only texts with the same salt share blocks
    num_computed: int = 0  # leading tokens whose keys and values are in `blocks`
    blocks: "array[int]" = field(default_factory=lambda: array("q"))  # which is quick to upload
    block_hashes: list[bytes] = field(default_factory=list)  # by the number of whole blocks

    window_blocks: "array[int]" = field(default_factory=lambda: array("q"))
    num_passed: int = 0  # leading window blocks, which it no longer holds
    state: HeldState | None = None
    forks: tuple[int, ...] = ()  # ascending lengths at which other texts may well part from it
    group: str = ""  # of texts that may share a part block too
    num_shared: int = 0  # leading tokens that all of those have

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_skippable(self) -> int:
        """Leading tokens whose logits are not needed."""
        return len(self.tokens) - 1

    def key_of(self, length: int) -> bytes:
        """Stands for the salt and so many tokens. Within a block, for the group too."""
        num_blocks, rest = divmod(length, BLOCK_SIZE)
        hashes = self.block_hashes = self.block_hashes or [_digest(self.cache_salt.encode())]
        while len(hashes) <= num_blocks:
            end = len(hashes) * BLOCK_SIZE
            hashes.append(_digest(hashes[-1], self.tokens[end - BLOCK_SIZE : end]))
        if not rest:
            return hashes[num_blocks]
        secret = _digest(hashes[num_blocks] + self.group.encode())
        return _digest(secret, self.tokens[length - rest : length])

    def hash_of(self, index: int) -> bytes:
        """Of that block, when it is full."""
        return self.key_of((index + 1) * BLOCK_SIZE)


def _digest(start: bytes, tokens: Sequence[int] = ()) -> bytes:
    return sha256(start + array("i", tokens).tobytes()).digest()
