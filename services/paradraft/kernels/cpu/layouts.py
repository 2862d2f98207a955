"""What each of GGUF's block types becomes. csrc/group_panel.h reads five layouts of codes."""

from typing import NamedTuple

from paradraft.kernels.cpu.library import (
    CODES_4,
    CODES_5,
    CODES_6,
    CODES_8,
    CODES_TABLE,
    GROUP_SIZE,
    GROUPS_PER_SUPER,
)

MAX_INPUTS = 2**20  # a rounded row must fit the pool's scratch space


class Layout(NamedTuple):
    format: int
    bits: int  # of a code
    zero_point: int = 0
    has_offsets: bool = False
    multipliers: int = 0  # for each group, where a super-group has the fp16 scale

    @property
    def groups_per_half(self) -> int:
        return GROUPS_PER_SUPER if self.multipliers else 1

    @property
    def bytes_per_weight(self) -> float:
        of_factors = (1 + self.has_offsets) * (self.multipliers + 2 / self.groups_per_half)
        return self.bits / 8 + of_factors / GROUP_SIZE


# In the order of BlockType in csrc/kernels.h.
LAYOUTS = {
    "Q4_0": Layout(CODES_4, 4, zero_point=8),
    "Q4_1": Layout(CODES_4, 4, has_offsets=True),
    "Q5_0": Layout(CODES_5, 5, zero_point=16),
    "Q5_1": Layout(CODES_5, 5, has_offsets=True),
    "Q8_0": Layout(CODES_8, 8),
    "Q4_K": Layout(CODES_4, 4, has_offsets=True, multipliers=1),
    "Q5_K": Layout(CODES_5, 5, has_offsets=True, multipliers=1),
    "Q6_K": Layout(CODES_6, 6, zero_point=32, multipliers=2),
    "IQ4_NL": Layout(CODES_TABLE, 4),
    "IQ4_XS": Layout(CODES_TABLE, 4, multipliers=1),
}
