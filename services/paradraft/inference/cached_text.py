"""A text, and what it holds of a model's cache."""

from array import array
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
    block_hashes: list[bytes] = field(default_factory=list)

    window_blocks: "array[int]" = field(default_factory=lambda: array("q"))
    num_passed: int = 0  # leading window blocks, which it no longer holds
    state: HeldState | None = None
    forks: tuple[int, ...] = ()  # ascending lengths at which other texts may well part from it

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_skippable(self) -> int:
        """Leading tokens whose logits are not needed."""
        return len(self.tokens) - 1

    def hash_of(self, index: int) -> bytes:
        """Stands for the salt and every token up to the end of that block."""
        hashes = self.block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else sha256(self.cache_salt.encode()).digest()
            start = len(hashes) * BLOCK_SIZE
            tokens = array("i", self.tokens[start : start + BLOCK_SIZE])
            hashes.append(sha256(parent + tokens.tobytes()).digest())
        return hashes[index]
