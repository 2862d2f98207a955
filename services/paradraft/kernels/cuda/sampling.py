"""Gumbel-max sampling for a whole batch in three launches, as ../reference/sampling.py does it.

A gap is how far a scaled logit lies below its row's largest. Every cut-off is a largest gap, which
is found by bisection, so nothing is sorted. Then parts of the row race, and then their winners.
"""

import struct
from array import array
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from paradraft.core.sampling import GREEDY, LARGEST_FLOAT32, Draw

DRAW_FIELDS = 4  # of 64 bits
BISECTION_LANES, RACE_LANES = 8192, 2048

_DRAW = struct.Struct("<QffifI4x")
_GREEDY = _DRAW.pack(*GREEDY)
# Where its fields lie, in words of 32 bits.
_KEY, _TEMPERATURE, _TOP_P, _TOP_K, _MAX_GAP, _FOLLOWS_VLLM, _WORDS = map(
    tl.constexpr, (0, 2, 3, 4, 5, 6, 8)
)


def pack_draws(draws: Iterable[Draw]) -> "array[int]":
    """Zeros are a greedy draw too."""
    return array("q", b"".join([_GREEDY if draw is GREEDY else _pack(*draw) for draw in draws]))


def read_temperatures(packed_draws: Tensor) -> Tensor:
    return packed_draws.view(torch.float32)[..., _TEMPERATURE.value]


def sample(logits: Tensor, packed_draws: Tensor, token_ids: Tensor | None) -> Tensor:
    """A column for each row, and a valid one even for NaN."""
    logits, draws = logits.contiguous(), packed_draws.contiguous().view(torch.int32)
    (num_rows, width), padded = logits.shape, triton.next_power_of_2(logits.shape[1])
    num_parts = triton.cdiv(width, RACE_LANES)
    limits = logits.new_empty(num_rows, 2, dtype=torch.float32)  # the peak and the largest gap
    scores = logits.new_empty(num_rows, num_parts, dtype=torch.float32)
    leaders = logits.new_empty(num_rows, num_parts, dtype=torch.int32)
    winners = logits.new_empty(num_rows, dtype=torch.long)
    _find_limits[(num_rows,)](
        logits, draws, limits, WIDTH=width, LANES=min(padded, BISECTION_LANES), num_warps=16
    )
    _race_part[num_rows, num_parts](
        *(logits, draws, limits, token_ids, scores, leaders),
        WIDTH=width,
        LANES=min(padded, RACE_LANES),
        num_warps=8,
    )
    _race_leaders[(num_rows,)](
        scores, leaders, winners, PARTS=num_parts, LANES=triton.next_power_of_2(num_parts)
    )
    return winners


def _pack(key: int, temperature: float, top_p: float, top_k: int, *rest: float) -> bytes:
    return _DRAW.pack(key, min(temperature, LARGEST_FLOAT32), top_p, min(top_k, 2**31 - 1), *rest)


@triton.jit(do_not_specialize_on_alignment=["draws"])
def _find_limits(
    logits: tl.tensor, draws: tl.tensor, limits: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, draw = logits + index * WIDTH, draws + index * _WORDS
    temperature = _load_float(draw + _TEMPERATURE)
    if temperature == 0:
        return
    peaks = tl.full([LANES], float("-inf"), tl.float32)
    for first in range(0, WIDTH, LANES):
        peaks = tl.maximum(peaks, _load_logits(row, first + tl.arange(0, LANES), WIDTH))
    peak, cutoff = tl.max(peaks), _load_float(draw + _MAX_GAP)

    top_k, top_p = tl.load(draw + _TOP_K), _load_float(draw + _TOP_P)
    if top_k > 0:
        _, cutoff, _ = _weigh(row, peak, temperature, cutoff, False, WIDTH, LANES)
        cutoff = _bisect(row, peak, temperature, cutoff, top_k, False, WIDTH, LANES)
    if top_p < 1:
        total, cutoff, _ = _weigh(row, peak, temperature, cutoff, True, WIDTH, LANES)
        cutoff = _bisect(row, peak, temperature, cutoff, top_p * total, True, WIDTH, LANES)
    tl.store(limits + 2 * index, peak)
    tl.store(limits + 2 * index + 1, cutoff)


@triton.jit
def _bisect(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    BY_CHANCE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The smallest gap that takes in the needed weight. Both bounds move to gaps that exist."""
    low = 0 * high
    while low < high:
        middle = low + (high - low) / 2
        middle = tl.where(middle < high, middle, low)
        weight, within, beyond = _weigh(row, peak, temperature, middle, BY_CHANCE, WIDTH, LANES)
        high = tl.where(weight >= needed, within, high)
        low = tl.where(weight >= needed, low, beyond)
    return high


@triton.jit
def _weigh(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    cutoff: tl.tensor,
    BY_CHANCE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The chance or the number of the tokens within a cut-off, and the gaps next to it."""
    weights, within = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
    beyond = tl.full([LANES], float("inf"), tl.float32)
    for first in range(0, WIDTH, LANES):
        gaps = (peak - _load_logits(row, first + tl.arange(0, LANES), WIDTH)) / temperature
        weights += tl.where(gaps <= cutoff, tl.exp(-gaps) if BY_CHANCE else 1.0, 0.0)
        within = tl.where(gaps <= cutoff, tl.maximum(within, gaps), within)
        beyond = tl.where(gaps > cutoff, tl.minimum(beyond, gaps), beyond)
    return tl.sum(weights), tl.max(within), tl.min(beyond)


@triton.jit(do_not_specialize_on_alignment=["draws"])
def _race_part(
    logits: tl.tensor,
    draws: tl.tensor,
    limits: tl.tensor,
    token_ids: tl.tensor,
    scores: tl.tensor,
    leaders: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    draw, columns = draws + index * _WORDS, part * LANES + tl.arange(0, LANES)
    values = _load_logits(logits + index * WIDTH, columns, WIDTH)
    temperature = _load_float(draw + _TEMPERATURE)
    if temperature != 0:
        ids = columns if token_ids is None else tl.load(token_ids + columns, mask=columns < WIDTH)
        gaps = (tl.load(limits + 2 * index) - values) / temperature
        is_kept = gaps <= tl.load(limits + 2 * index + 1)
        values = tl.where(is_kept, _noise(ids.to(tl.uint32), draw) - gaps, float("-inf"))
    score, lane = tl.max(values, 0, return_indices=True)
    tl.store(scores + index * tl.num_programs(1) + part, score)
    tl.store(leaders + index * tl.num_programs(1) + part, part * LANES + lane)


@triton.jit
def _race_leaders(
    scores: tl.tensor,
    leaders: tl.tensor,
    winners: tl.tensor,
    PARTS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    first = tl.program_id(0) * PARTS
    part = tl.argmax(_load_logits(scores + first, tl.arange(0, LANES), PARTS), 0)
    tl.store(winners + tl.program_id(0), tl.load(leaders + first + part))


@triton.jit
def _noise(ids: tl.tensor, draw: tl.tensor) -> tl.tensor:
    low, high = tl.load(draw + _KEY).to(tl.uint32), tl.load(draw + _KEY + 1).to(tl.uint32)
    mixed = _absorb(low, ids) if tl.load(draw + _FOLLOWS_VLLM) else _scramble(ids ^ low)
    uniform = ((_scramble(mixed ^ high) >> 1).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31
    # Rare tokens win on tiny values, where the subtraction would round.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    direct = -tl.log(tl.maximum(1 - uniform, 2.0**-24))
    return -tl.log(tl.where(uniform < 2.0**-7, series, direct))


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    word = word * 0xCC9E2D51
    word = state ^ (word << 15 | word >> 17) * 0x1B873593
    return (word << 13 | word >> 19) * 5 + 0xE6546B64


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """NaN counts as the lowest."""
    values = tl.load(row + columns, mask=columns < WIDTH, other=float("-inf")).to(tl.float32)
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
