"""P-EAGLE: EAGLE-3's network, with every draft from one causal pass.

Rows beyond the context take a learned mask state and the mask token, and so wait for nothing.
"""

from torch import Tensor

from paradraft.drafter.algorithms.eagle3 import Eagle3
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import NewRows
from paradraft.drafter.sampler import Sampler
from paradraft.kernels.backend import Backend


class PEagle(Eagle3):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        mask_features = checkpoint.tensors["mask_hidden"][0].to(backend.device, backend.dtype)
        with backend.working():
            self._mask_state = self._fuse(mask_features)

    def _fuse_chain(self, checkpoint: Checkpoint, backend: Backend) -> None:
        """It drafts no chain."""

    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        assert self.config.mask_token is not None
        masks = self._mask_state, self.config.mask_token, num_drafts - 1
        rows = rows.with_masks(self._fuse(rows.features), *masks)
        outputs = self._run(rows.features, rows.next_tokens, rows.spans)
        logits = self._head(self._norm(rows.take_last(outputs, num_drafts)))
        return self._draft_independently(logits, sampler, num_drafts)
