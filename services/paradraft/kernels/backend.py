"""What a model needs from the hardware. The C kernels and torch both provide it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.models.layers import LayerWeights, Projection, Weight
from paradraft.models.spec import ModelSpec, Recurrent

BLOCK_SIZE = 32  # tokens in a KV block; csrc/kernels.h has the same
MAX_UNSETTLED = 40  # rows that a state's log holds: a block and a prompt's end, or a draft

Indices = Sequence[int] | Tensor
RowFunction = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class Capacity(NamedTuple):
    """Of a decoder's cache, by the kinds of room that it has."""

    blocks: int
    window_blocks: int = 0  # for the layers that slide
    states: int = 0  # each for all the recurrent layers of a sequence

    def count_bytes(self, unit_bytes: "Capacity") -> int:
        return sum(count * size for count, size in zip(self, unit_bytes, strict=True))


class BlockCopy(NamedTuple):
    source: int
    target: int
    slides: bool  # they are sliding layers' blocks


class StateUse(NamedTuple):
    """A recurrent state cannot be cut short, so rows enter it only once they are settled.

    The inputs of later rows wait in a log beside it, and the next pass replays those that held.
    """

    source: int | None = None  # None at the start of a text
    target: int = 0  # which may be the same state
    num_replayed: int = 0  # of the source's log, before the span's own rows
    num_unsettled: int = 0  # of all those, the last ones, which go to the target's log


class Span(NamedTuple):
    """Consecutive rows of one sequence."""

    blocks: Sequence[int]  # the sequence's KV blocks, these rows' included
    start: int  # the first row's place in those blocks
    position: int  # its RoPE position; beyond `start` when earlier context is missing
    num_rows: int
    num_unread: int = 0  # leading rows whose final states may be left unfinished
    window_blocks: Sequence[int] = ()  # if not the same. Those behind the window are never read
    state: StateUse = StateUse()

    def in_window_blocks(self) -> "Span":
        return self._replace(blocks=self.window_blocks or self.blocks)


@dataclass(frozen=True)
class PaddedSpans:
    """Spans that only the device knows, so that one graph serves any. They need `has_graphs`.

    Each takes `width` rows: padding, a sequence's new rows, and `num_ahead` rows beyond those.
    If the width leaves no room for them all, it takes the last.
    """

    # For each sequence: where in `blocks` its own begin, the place and the position after its new
    # rows, and their number. Without any, all its rows are padding.
    table: Tensor
    blocks: Tensor
    width: int
    num_ahead: int = 0

    def __len__(self) -> int:
        return len(self.table)


Spans = Sequence[Span] | PaddedSpans


def log_shape(recurrent: Recurrent) -> tuple[int, int]:
    """It begins with the settled rows that the convolution still reads."""
    width = recurrent.num_channels + 2 * recurrent.num_value_heads
    return recurrent.kernel_size - 1 + MAX_UNSETTLED, width


def describe_state(span: Span, num_states: int) -> tuple[int, int, int, int]:
    """For kernels, which trust it."""
    source, target, num_replayed, num_unsettled = span.state
    if not (
        (source in range(num_states) if span.start else not num_replayed and source is None)
        and target in range(num_states)
        and 0 <= num_replayed <= MAX_UNSETTLED
        and 0 <= num_unsettled <= min(MAX_UNSETTLED, num_replayed + span.num_rows)
    ):
        raise ValueError(f"{span.state} does not fit its rows, or the {num_states} states")
    return -1 if source is None else source, target, num_replayed, num_unsettled


def slots_of(blocks: Sequence[int], start: int, end: int) -> list[int]:
    """Where a sequence's places lie among all the cache's tokens."""
    slots = list[int]()
    while start < end:
        index, offset = divmod(start, BLOCK_SIZE)
        first, count = blocks[index] * BLOCK_SIZE + offset, min(end - start, BLOCK_SIZE - offset)
        slots += range(first, first + count)
        start += count
    return slots


class Decoder(Protocol):
    """A stack of decoder layers with its paged KV cache."""

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
        layer_inputs: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs and caches the spans' rows. May overwrite `hidden` [rows, hidden_size].

        Returns the residual stream after the last layer, and [rows, taps, hidden_size] of it after
        each of `tap_layers` layers, which ascend. The first layer's attention reads `first_input`
        in place of the normed `hidden`, as EAGLE's does. `layer_inputs` has each layer's own
        embedding end to end, if the model has those.
        """

    def store_context(self, context: Tensor, spans: Spans) -> None:
        """Caches in every layer the keys and values of the same rows, as block drafters do."""

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        """No source is an earlier copy's target."""


class Head(Protocol):
    """From normed final states to the vocabulary."""

    def logits(self, rows: Tensor) -> Tensor: ...

    def draw(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        """The very tokens that `sample` draws from `logits`, but it may find them sooner."""


class ChainParts(NamedTuple):
    """An EAGLE drafter, from its fused states on."""

    embedding: Tensor
    token_norm: RowFunction
    state_norm: RowFunction
    decoder: Decoder
    final_norm: RowFunction
    head: RowFunction
    token_ids: Tensor  # of the head's outputs
    norm_before_residual: bool
    norm_output: bool


class FusedChain(Protocol):
    def __call__(
        self,
        states: Tensor,
        tokens: Sequence[int],
        spans: Sequence[Span],
        draws: Sequence[Draw],
        give_up_below: float,
    ) -> list[list[tuple[int, float]]]:
        """Each span's tokens with their chances. `draws` go draft by draft.

        It stops early once, in every span, the product of the chances is under `give_up_below`.
        """


class KernelSeconds(NamedTuple):
    """Running totals."""

    matmuls: float  # and the rest of the decoder, but for its attention
    attention: float
    head: float
    sampling: float


class Backend(Protocol):
    """Builds layers. They all belong to one thread at a time."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations
    is_bit_exact: bool  # a row's results do not depend on its batch or on the threads
    runs_ahead: bool  # its calls return before their work is done, so reading a result waits
    has_graphs: bool

    def quantized(self) -> "Backend":
        """The same threads, for layers that may trade precision for speed, as a drafter's may."""

    def linear(self, projection: Projection) -> RowFunction: ...

    def head(self, projection: Projection) -> Head: ...

    def look_up(self, table: Weight, ids: Indices) -> Tensor:
        """Rows of a table that is on the device, as activations."""

    def take_in(self, states: Tensor) -> Tensor:
        """[rows, taps, width] from any device, as rows of activations."""

    def put_rows(self, table: Tensor, places: Sequence[int], activations: Tensor) -> None:
        """Into a table of bf16."""

    def read_back(self, states: Tensor, drawn: Tensor | None) -> tuple[Sequence[int], list[int]]:
        """Which rows are finite, and the tokens. No other method waits for the device."""

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction: ...

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> Decoder: ...

    def fuse_chain(self, parts: ChainParts) -> FusedChain | None:
        """A quicker way than to call the parts in turn, if it has one."""

    def unit_bytes(self, config: ModelSpec) -> Capacity:
        """Of one block of each kind, and of one state."""

    def bytes_per_weight(self, stored: str) -> float:
        """The most that it holds for a matrix of that format, such as BF16."""

    def bytes_per_head_weight(self, stored: str, width: int, *, is_tied: bool) -> float:
        """The same for the output head, beside the embedding as it is stored."""

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        """A column for each row. `token_ids` (int32) names a reduced vocabulary's columns."""

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """What `sample` draws from, in fp32."""

    def working(self) -> AbstractContextManager[None]:
        """Keeps the threads ready for a burst of calls. Outside it they leave the cores alone."""

    def seconds(self) -> KernelSeconds | None:
        """None unless it times its kernels."""
