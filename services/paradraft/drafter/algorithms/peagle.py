"""P-EAGLE: EAGLE-3's network, with every draft from one causal pass.

Rows beyond the context take a learned mask state and the mask token, and so wait for nothing.
"""

import torch

from paradraft.drafter.algorithms.eagle3 import Eagle3
from paradraft.drafter.algorithms.network import NewRows
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.sampler import DraftSampler
from paradraft.kernels.backend import Backend
from paradraft.speculation.interface import Draft


class PEagle(Eagle3):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        mask_features = checkpoint.tensors["mask_hidden"][0].to(backend.device, backend.dtype)
        with backend.working():
            self._mask_state = self._fuse(mask_features)

    def _fuse_chain(self, checkpoint: Checkpoint, backend: Backend) -> None:
        """It drafts no chain."""

    def draft(self, rows: NewRows, sampler: DraftSampler, num_drafts: int) -> list[Draft]:
        assert self.config.mask_token is not None
        known_states = torch.cat([self._fuse(rows.features), self._mask_state])
        known_tokens = [*rows.next_tokens, self.config.mask_token]
        masks = [len(rows.next_tokens)] * (num_drafts - 1)

        order: list[int] = []  # each sequence's new rows, then its masks
        drafting_rows: list[int] = []
        for span, last in zip(rows.spans, rows.last_rows, strict=True):
            order += [*range(last + 1 - span.num_rows, last + 1), *masks]
            drafting_rows += range(len(order) - num_drafts, len(order))
        outputs = self._run(
            self._look_up(known_states, order),
            [known_tokens[row] for row in order],
            [span._replace(num_rows=span.num_rows + len(masks)) for span in rows.spans],
        )
        logits = self._head(self._norm(self._look_up(outputs, drafting_rows)))
        return self._draft_independently(logits, sampler, num_drafts)
