"""How a request's tokens are drawn.

A token is the argmax of its scaled logit plus Gumbel noise. The noise is a hash of the seed, the
choice, the position and the token id, so the verifier and the drafter draw with the same noise
without exchanging it, and no draw depends on an earlier one.
"""

import math
import struct
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple

from paradraft.core.errors import UserError

GREEDY_BELOW_TEMPERATURE = 1e-5
_LARGEST_FLOAT32 = (2 - 2**-23) * 2**127


class Draw(NamedTuple):
    """Everything but the logits that decides one token."""

    noise_key: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    max_gap: float = _LARGEST_FLOAT32  # by which a scaled logit may lie below the largest


GREEDY = Draw()


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0  # tells apart the completions of one request
    min_p: float = 0.0  # of the likeliest token's probability

    def __post_init__(self) -> None:
        are_shares = 0 <= self.top_p <= 1 and 0 <= self.min_p <= 1
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and are_shares):
            raise UserError(f"Sampling settings are out of range: {self}.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW_TEMPERATURE

    def draw_at(self, position: int) -> Draw:
        """The draw of the token at `position`, counted from the start of the prompt."""
        if self.is_greedy:
            return GREEDY
        digest = blake2b(struct.pack("<3Q", self.seed, self.choice, position), digest_size=8)
        noise_key = int.from_bytes(digest.digest(), "little")
        max_gap = abs(math.log(self.min_p)) if self.min_p else _LARGEST_FLOAT32
        return Draw(noise_key, self.temperature, self.top_p, self.top_k, max_gap)
