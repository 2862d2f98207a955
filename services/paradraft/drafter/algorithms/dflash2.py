"""DFlash2: DFlash with convolutions in its layers, and a selector that makes its drafts cohere.

The selector takes each slot's likeliest few tokens, and scores them again by the token before.
"""

import torch
from torch import Tensor

from paradraft.drafter.algorithms.convolved_decoder import ConvolvedDecoder
from paradraft.drafter.algorithms.dflash import DFlash
from paradraft.drafter.algorithms.network import peak_probabilities
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import NewRows
from paradraft.drafter.sampler import Sampler
from paradraft.kernels.backend import Backend, Decoder, Indices


class DFlash2(DFlash):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        self._predecessors, successors = (
            checkpoint.tensors[f"candidate_selector.{role}_codebook"].to(backend.device)
            for role in ("predecessor", "successor")
        )
        self._successors = successors[checkpoint.token_ids.to(backend.device)]  # by the head's row
        self._project = self._load_linear(checkpoint, "candidate_selector.hidden_projection")

    def _load_decoder(self, checkpoint: Checkpoint, num_blocks: int) -> Decoder:
        return ConvolvedDecoder(checkpoint, self.backend, num_blocks)

    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        assert self.config.dflash2 is not None
        slots = self._run_blocks(rows, num_drafts)
        logits = self._logits(slots).unflatten(0, (-1, num_drafts))
        best, candidates = logits.topk(self.config.dflash2.selector_top_k)
        successors = self._successors[candidates].to(logits.dtype)
        projected = self._project(slots).unflatten(0, (-1, num_drafts))

        tokens: Indices = rows.anchors
        chances = []
        for step in range(num_drafts):
            query = self.backend.look_up(self._predecessors, tokens) * projected[:, step]
            scores = best[:, step] + (successors[:, step] * query[:, None]).sum(-1)
            ruled_out = logits.new_full(logits[:, step].shape, -torch.inf)
            tokens = sampler.draw(ruled_out.scatter_(1, candidates[:, step], scores))
            chances.append(peak_probabilities(scores))
        return torch.stack(chances, dim=1)
