"""The context that is new in a round, as a network reads it: listed by the host, or padded."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.kernels.backend import PaddedSpans, Span
from paradraft.kernels.uploads import upload


@dataclass
class ListedRows:
    """Several sequences' rows, end to end. Each one's last next token is its anchor."""

    features: Tensor  # [rows, taps * the verifier's hidden size]
    next_tokens: list[int]
    spans: list[Span]

    @property
    def anchors(self) -> list[int]:
        return [self.next_tokens[end - 1] for end in self._ends]

    def anchors_with_masks(self, mask_token: int, num_masks: int) -> list[int]:
        return [token for anchor in self.anchors for token in (anchor, *[mask_token] * num_masks)]

    def scratch(self, offset: int, num_rows: int) -> list[Span]:
        """Rows at `offset` from each sequence's anchor. The next round writes over them."""
        return [
            Span(blocks, start + length + offset, position + length + offset, num_rows)
            for blocks, start, position, length, *_ in self.spans
        ]

    def with_masks(self, states: Tensor, mask_state: Tensor, mask_token: int, count: int) -> Self:
        """`states` in place of the features, and scratch rows of masks after each sequence's."""
        tokens, order = [*self.next_tokens, mask_token], list[int]()
        for span, end in zip(self.spans, self._ends, strict=True):
            order += [*range(end - span.num_rows, end), *[len(self.next_tokens)] * count]
        return type(self)(
            torch.cat([states, mask_state]).index_select(0, upload(order, states.device)),
            [tokens[row] for row in order],
            [span._replace(num_rows=span.num_rows + count) for span in self.spans],
        )

    def take_last(self, outputs: Tensor, count: int) -> Tensor:
        """Of each sequence's rows."""
        rows = [row for end in self._ends for row in range(end - count, end)]
        return outputs.index_select(0, upload(rows, outputs.device))

    @property
    def _ends(self) -> list[int]:
        return list(accumulate(span.num_rows for span in self.spans))


@dataclass
class PaddedRows:
    """The same with equally many rows for each sequence, its padding first. A graph can hold it."""

    features: Tensor
    next_tokens: Tensor
    spans: PaddedSpans

    @property
    def anchors(self) -> Tensor:
        return self.take_last(self.next_tokens, 1)

    def anchors_with_masks(self, mask_token: int, num_masks: int) -> Tensor:
        return functional.pad(self.anchors[:, None], (0, num_masks), value=mask_token).flatten()

    def scratch(self, offset: int, num_rows: int) -> PaddedSpans:
        return replace(self.spans, width=num_rows, num_ahead=offset + num_rows)

    def with_masks(self, states: Tensor, mask_state: Tensor, mask_token: int, count: int) -> Self:
        masks = mask_state.expand(len(self.spans), count, -1)
        tokens = functional.pad(self._by_sequence(self.next_tokens), (0, count), value=mask_token)
        return type(self)(
            torch.cat([self._by_sequence(states), masks], dim=1).flatten(0, 1),
            tokens.flatten(),
            replace(self.spans, width=self.spans.width + count, num_ahead=count),
        )

    def take_last(self, outputs: Tensor, count: int) -> Tensor:
        return self._by_sequence(outputs)[:, -count:].flatten(0, 1).contiguous()

    def _by_sequence(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (-1, self.spans.width))


NewRows = ListedRows | PaddedRows
