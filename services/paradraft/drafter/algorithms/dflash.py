"""DFlash: one pass over a block of the anchor followed by mask tokens.

The verifier's states become keys and values of every layer. In the anchor-first layout a slot
predicts the token after its own place. In the fill-in layout it predicts the token at it.
"""

from torch import Tensor

from paradraft.drafter.algorithms.network import Network
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import NewRows
from paradraft.drafter.sampler import Sampler
from paradraft.kernels.backend import Backend


class DFlash(Network):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        self._context_norm = self._load_norm(checkpoint, "hidden_norm")
        # Where slots see later ones, a block shorter than the trained one would change them all.
        self._fewest_drafts = 1 if self.config.is_causal else self.config.num_drafts

    def num_scratch_rows(self, num_drafts: int) -> int:
        return self.config.num_idle_slots + max(num_drafts, self._fewest_drafts)

    def store_context(self, rows: NewRows) -> None:
        self._decoder.store_context(self._context_norm(self._fc(rows.features)), rows.spans)

    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        logits = self._logits(self._run_blocks(rows, num_drafts))
        return self._draft_independently(logits, sampler, num_drafts)

    def _logits(self, slots: Tensor) -> Tensor:
        logits, (_, multiplier, cap) = self._head(slots), self.config.scales
        if cap:
            return logits.mul_(multiplier / cap).tanh_().mul_(cap)
        return logits if multiplier == 1 else logits.mul_(multiplier)

    def _run_blocks(self, rows: NewRows, num_drafts: int) -> Tensor:
        """The normed outputs of each sequence's drafting slots in turn."""
        assert self.config.mask_token is not None
        self.store_context(rows)
        num_slots, first = self.num_scratch_rows(num_drafts), self.config.num_idle_slots
        tokens = rows.anchors_with_masks(self.config.mask_token, num_slots - 1)
        slots = self.backend.look_up(self._embedding, tokens)
        if (scale := self.config.scales.input_embedding_scale) != 1:
            slots *= scale
        slots, _ = self._decoder.forward(slots, rows.scratch(0, num_slots))
        drafting = slots.unflatten(0, (-1, num_slots))[:, first : first + num_drafts]
        return self._norm(drafting.flatten(0, 1).contiguous())
