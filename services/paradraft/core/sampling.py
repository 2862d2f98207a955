"""How a request's tokens are drawn.

A token is the argmax of its scaled logit plus Gumbel noise. The noise is a hash of the seed, the
choice, the position and the token id, so the verifier and the drafter draw with the same noise
without exchanging it, and no draw depends on an earlier one.

vLLM draws in the same way with another hash, which a drafter beside it follows: MurmurHash3 of the
seed, the position before the token, and the token id.
"""

import math
import struct
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from paradraft.core.errors import UserError

GREEDY_BELOW_TEMPERATURE = 1e-5
LARGEST_FLOAT32 = (2 - 2**-23) * 2**127
_WORD = 0xFFFFFFFF
_VLLM_HASHED_BYTES = 16


class Draw(NamedTuple):
    """Everything but the logits that decides one token."""

    noise_key: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    max_gap: float = LARGEST_FLOAT32  # by which a scaled logit may lie below the largest
    follows_vllm: bool = False


GREEDY = Draw()


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0  # tells apart the completions of one request
    min_p: float = 0.0  # of the likeliest token's probability
    follows_vllm: bool = False  # in its noise

    def __post_init__(self) -> None:
        are_shares = 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and are_shares):
            raise UserError(f"Sampling settings are out of range: {self}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW_TEMPERATURE

    def draw_at(self, position: int) -> Draw:
        """The draw of the token at `position`, counted from the start of the prompt."""
        return self.draws_from(position, 1)[0]

    def draws_from(self, position: int, count: int) -> list[Draw]:
        if self.is_greedy:
            return [GREEDY] * count
        max_gap = abs(math.log(self.min_p)) if self.min_p else LARGEST_FLOAT32
        settings = self.temperature, self.top_p, self.top_k, max_gap, self.follows_vllm
        key_at = self._vllms_key if self.follows_vllm else self._own_key
        return [Draw(key_at(at), *settings) for at in range(position, position + count)]

    def _own_key(self, position: int) -> int:
        digest = blake2b(struct.pack("<3Q", self.seed, self.choice, position), digest_size=8)
        return int.from_bytes(digest.digest(), "little")

    def _vllms_key(self, position: int) -> int:
        """The hash's state before the token id, and above it the length that ends the hash."""
        return _VLLM_HASHED_BYTES << 32 | absorb(_absorb_seed(self.seed), position - 1)


def absorb(state: Any, word: Any) -> Any:
    """A round of MurmurHash3, on 32 bits held in integers or in tensors of 64."""
    word = _rotate(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
    return _rotate(state ^ word, 13) * 5 + 0xE6546B64 & _WORD


def scramble(x: Any) -> Any:
    """MurmurHash3's finaliser."""
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16


@lru_cache(maxsize=1024)
def _absorb_seed(seed: int) -> int:
    return absorb(absorb(0, seed & _WORD), seed >> 32)


def _rotate(word: Any, bits: int) -> Any:
    return (word << bits | word >> 32 - bits) & _WORD
