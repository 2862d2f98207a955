"""What one of vLLM's steps has done, brought to the host with one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paradraft.speculation.states import STATE_DTYPE

NUM_COLUMNS = 5


class Stepped(NamedTuple):
    """A request's share of a step."""

    request_id: str
    first_row: int
    start: int  # the position of that row
    tokens: Sequence[int]  # of its rows, without rejected drafts
    sampled: int | None  # the token after those, unless its prompt goes on
    num_draft_rows: int  # with padding
    is_decoding: bool
    seed: int  # of vLLM's noise, unsigned


class StepReading:
    """To make one waits for nothing, so its work is queued while the GPU still runs the step."""

    def __init__(
        self,
        batch: Any,
        taps: Sequence[Tensor],
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        seeds: Tensor,
    ) -> None:
        self._batch, slots = batch, batch.idx_mapping
        # The batch's arrays on the host may be a step ahead.
        starts = batch.positions.index_select(0, batch.query_start_loc[: batch.num_reqs])
        columns = [starts, num_sampled, num_rejected, last_sampled[slots, 0], seeds[slots]]
        self._values = torch.cat([*columns, batch.input_ids[: batch.num_tokens]])
        self.states = torch.stack([*taps], dim=1).to(STATE_DTYPE) if taps else None

    def await_requests(self) -> list[Stepped]:
        batch, values, count = self._batch, self._values.tolist(), self._batch.num_reqs
        first_token = NUM_COLUMNS * count
        tokens, bounds = values[first_token:], batch.query_start_loc_np.tolist()
        draft_rows = batch.num_draft_tokens_per_req
        drafted = [0] * count if draft_rows is None else draft_rows.tolist()
        is_prompt, stepped = batch.is_prefilling_np.tolist(), []
        for index, request_id in enumerate(batch.req_ids):
            start, has_sampled, num_rejected, last, seed = values[index:first_token:count]
            stepped.append(
                Stepped(
                    request_id,
                    bounds[index],
                    start,
                    tokens[bounds[index] : bounds[index + 1] - num_rejected],
                    last if has_sampled else None,
                    drafted[index],
                    not is_prompt[index],
                    seed % 2**64,
                )
            )
        return stepped
