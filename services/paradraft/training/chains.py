"""The chains of a batch, which are trained a draft at a time and may be dropped after any."""

import torch
from torch import Tensor

from paradraft.training.attention import Memory
from paradraft.training.data.batches import Batch, Rows
from paradraft.training.modules import ROWS_AT_A_TIME

# A draft is worth something only when those before it hold, so after a miss most chains stop.
SHARE_AFTER_MISS = 0.3
# Rounds start where a draft has failed, so most chains whose anchor was foreseen stop too.
SHARE_IF_FORESEEN = 0.3


class Chains:
    def __init__(self, batch: Batch, memories: list[Memory], states: Tensor) -> None:
        self.batch = batch
        self.memories = memories  # by layer
        self.states = states  # a row for each chain that is going: what one draft leaves the next
        self.going = torch.arange(len(batch.last_rows), device=batch.last_rows.device)

    def rows(self, offset: int, count: int = 1) -> Rows:
        return self.batch.chain_rows(self.going, offset, count)

    def previous_tokens(self, step: int) -> Tensor:
        """The anchor for the first draft, and the true token before each further one."""
        return self.batch.next_tokens[self.batch.last_rows[self.going] + step]

    def keep(self, places: Tensor) -> None:
        """`places` are ascending, among the chains that are going."""
        self.going, self.states = self.going[places], self.states.index_select(0, places)
        for memory in self.memories:
            memory.keep(places)

    def thin_out(self, step: int, hits: Tensor, chance: torch.Generator) -> None:
        """Keeps for `step` those that serving would reach, and a share of the others."""
        shares = torch.where(hits, 1, SHARE_AFTER_MISS) * self.batch.has_draft[self.going, step]
        if step == 1:
            is_foreseen = hits[:-1] & (self.batch.last_rows[self.going].diff() == 1)
            shares[1:] *= torch.where(is_foreseen, SHARE_IF_FORESEEN, 1)
        ranks = torch.rand(len(hits), generator=chance).to(hits.device) / shares
        count = int((ranks < 1).sum())
        if torch.is_autocast_enabled("cpu") and count > 4 * ROWS_AT_A_TIME:
            count -= count % ROWS_AT_A_TIME  # a few fewer, which need no padding
        self.keep(ranks.argsort()[:count].sort().values)
