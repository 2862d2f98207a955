"""A gated DeltaNet over a batch. `StateUse` says what a span does with its state and its log.

A span's history is its source's log, as far as that is replayed, and then its own rows.
"""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from paradraft.kernels.backend import Span, describe_state
from paradraft.kernels.layers import Memory
from paradraft.kernels.reference.operations import UNIT_EPSILON

SPAN_FIELDS = 6
VALUE_LANES, LOG_LANES = 32, 512


def pack_spans(spans: Sequence[Span], size: int, num_states: int) -> "array[int]":
    """For `size` spans. One without rows does nothing."""
    fields, first_row = array("q"), 0
    for span in spans:
        fields.extend((first_row, span.num_rows, *describe_state(span, num_states)))
        first_row += span.num_rows
    return fields + array("q", [0]) * (SPAN_FIELDS * size - len(fields))


def recur(spans: Tensor, projected: Tensor, memory: Memory) -> Tensor:
    spec, (kernel, decay_rates, step_biases, _), matrices, logs = memory
    num_spans, (_, log_rows, log_width) = len(spans) // SPAN_FIELDS, logs.shape
    shape = len(projected), spec.num_value_heads, spec.value_dim
    recalled = projected.new_zeros(shape, dtype=torch.float32)
    sizes = {"FIELDS": SPAN_FIELDS, "WIDTH": projected.shape[1], "TAPS": spec.kernel_size}
    sizes |= {"LOG_ROWS": log_rows, "LOG_WIDTH": log_width}
    _recall[num_spans, spec.num_value_heads, triton.cdiv(spec.value_dim, VALUE_LANES)](
        *(spans, projected, logs, matrices, kernel, decay_rates, step_biases, recalled),
        **sizes,
        KEY_HEADS=spec.num_key_heads,
        HEADS=spec.num_value_heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        CYCLES=spec.cycles_key_heads,
        EPSILON=UNIT_EPSILON,
        KEY_LANES=triton.next_power_of_2(spec.key_dim),
        VALUE_LANES=VALUE_LANES,
    )
    # Only now, since it may write over what the other kernel reads.
    _write_log[num_spans, triton.cdiv(log_width, LOG_LANES)](
        spans, projected, logs, **sizes, LANES=LOG_LANES
    )
    return recalled


@triton.jit(do_not_specialize_on_alignment=["spans"])
def _recall(
    spans: tl.tensor,
    projected: tl.tensor,
    logs: tl.tensor,
    matrices: tl.tensor,
    kernel: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    recalled: tl.tensor,
    FIELDS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    LOG_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CYCLES: tl.constexpr,
    EPSILON: tl.constexpr,
    KEY_LANES: tl.constexpr,
    VALUE_LANES: tl.constexpr,
) -> None:
    """Some columns of one head's matrix, which depend on no others."""
    span, head = spans + FIELDS * tl.program_id(0), tl.program_id(1)
    if tl.load(span + 1) == 0:
        return
    history = _open_history(span, projected, logs, WIDTH, TAPS, LOG_ROWS, LOG_WIDTH)
    source, target, num_replayed = tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)
    num_rows = num_replayed + tl.load(span + 1)
    num_settled = num_rows - tl.load(span + 5)

    dims, columns = (
        tl.arange(0, KEY_LANES),
        tl.program_id(2) * VALUE_LANES + tl.arange(0, VALUE_LANES),
    )
    is_dim, is_column = dims < KEY_DIM, columns < VALUE_DIM
    of_query = (head % KEY_HEADS if CYCLES else head // (HEADS // KEY_HEADS)) * KEY_DIM + dims
    of_key = of_query + KEY_HEADS * KEY_DIM
    of_value = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    cells = matrices + (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    is_cell, state_size = is_dim[:, None] & is_column[None, :], HEADS * KEY_DIM * VALUE_DIM
    matrix = tl.load(cells + source * state_size, mask=_when(source >= 0, is_cell), other=0.0)
    tl.store(cells + target * state_size, matrix, mask=_when(num_settled == 0, is_cell))

    CHANNELS: tl.constexpr = LOG_WIDTH - 2 * HEADS
    for row in range(num_rows):
        query = _convolve(history, row, of_query, is_dim, kernel, CHANNELS, TAPS)
        key = _convolve(history, row, of_key, is_dim, kernel, CHANNELS, TAPS)
        value = _convolve(history, row, of_value, is_column, kernel, CHANNELS, TAPS)
        query *= tl.rsqrt((tl.sum(query * query) + EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + EPSILON)
        strength = tl.sigmoid(_read(history, row + TAPS - 1, CHANNELS + head, head < HEADS))
        step = _read(history, row + TAPS - 1, CHANNELS + HEADS + head, head < HEADS)
        step += tl.load(step_biases + head)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))

        matrix *= tl.exp(tl.load(decay_rates + head) * softplus)
        surprise = (value - tl.sum(key[:, None] * matrix, 0)) * strength
        matrix += key[:, None] * surprise[None, :]
        output = recalled + ((tl.load(span) + row - num_replayed) * HEADS + head) * VALUE_DIM
        is_wanted = _when(row >= num_replayed, is_column)
        tl.store(output + columns, tl.sum(query[:, None] * matrix, 0), mask=is_wanted)
        tl.store(cells + target * state_size, matrix, mask=_when(row + 1 == num_settled, is_cell))


@triton.jit(do_not_specialize_on_alignment=["spans"])
def _write_log(
    spans: tl.tensor,
    projected: tl.tensor,
    logs: tl.tensor,
    FIELDS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    LOG_WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    span, columns = (
        spans + FIELDS * tl.program_id(0),
        tl.program_id(1) * LANES + tl.arange(0, LANES),
    )
    if tl.load(span + 1) == 0:
        return
    history = _open_history(span, projected, logs, WIDTH, TAPS, LOG_ROWS, LOG_WIDTH)
    num_unsettled, is_real = tl.load(span + 5), columns < LOG_WIDTH
    num_settled = tl.load(span + 4) + tl.load(span + 1) - num_unsettled
    target = logs + tl.load(span + 3) * LOG_ROWS * LOG_WIDTH + columns
    for row in range(TAPS - 1 + num_unsettled):
        values = _read(history, num_settled + row, columns, is_real)
        tl.debug_barrier()  # the source may be the target
        tl.store(target + row * LOG_WIDTH, values, mask=is_real)


@triton.jit
def _open_history(
    span: tl.tensor,
    projected: tl.tensor,
    logs: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    LOG_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    source, num_logged = tl.load(span + 2), TAPS - 1 + tl.load(span + 4)
    log, own = logs + source * LOG_ROWS * LOG_WIDTH, projected + tl.load(span) * WIDTH
    return log, LOG_WIDTH, source >= 0, num_logged, own, WIDTH


@triton.jit
def _read(history: tl.tensor, row: tl.tensor, columns: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    log, log_width, has_log, num_logged, own, width = history
    is_logged, is_own = (
        _when(has_log, _when(row < num_logged, is_real)),
        _when(row >= num_logged, is_real),
    )
    new = tl.load(own + (row - num_logged) * width + columns, mask=is_own, other=0.0)
    return tl.load(log + row * log_width + columns, mask=is_logged, other=0.0) + new.to(tl.float32)


@triton.jit
def _convolve(
    history: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    is_real: tl.tensor,
    kernel: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    mixed = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(kernel + tap * CHANNELS + columns, mask=is_real, other=0.0)
        mixed += weights * _read(history, row + tap, columns, is_real)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _when(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Triton's interpreter cannot broadcast a lone comparison."""
    return mask.to(tl.int32) * tl.where(condition, 1, 0) > 0
