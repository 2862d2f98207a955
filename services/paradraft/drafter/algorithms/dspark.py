"""DSpark: DFlash's one pass, then a cheap head from token to token.

The Markov head biases each slot's logits by the token before it, and the confidence head says how
likely the slot's draft is to hold. A checkpoint may lack either.
"""

import torch
from torch import Tensor

from paradraft.core.generation import MAX_DRAFT_TOKENS
from paradraft.drafter.algorithms.dflash import DFlash
from paradraft.drafter.algorithms.network import peak_probabilities
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import NewRows
from paradraft.drafter.sampler import Sampler
from paradraft.kernels.backend import Backend, Indices
from paradraft.kernels.uploads import upload

# The head never sees the logits, whose peak foretells more. The two together foretell the most.
HEAD_SHARE = 0.25


class DSpark(DFlash):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        if self.config.markov_rank:
            table = checkpoint.tensors["markov_head.markov_w1.weight"]
            self._markov_table = table.to(backend.device)
            self._markov_bias = self._load_linear(checkpoint, "markov_head.markov_w2")
        if self.config.enable_confidence_head:
            self._confidence = self._load_linear(checkpoint, "confidence_head.proj")
        if calibration := self.config.calibration:
            self._fits = upload(
                calibration.list_fits(MAX_DRAFT_TOKENS), backend.device, torch.float32
            )

    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        slots = self._run_blocks(rows, num_drafts)
        logits = self._logits(slots).unflatten(0, (-1, num_drafts))

        tokens: Indices = rows.anchors
        markov_states = []
        for step_logits in logits.unbind(1):
            if self.config.markov_rank:
                markov_states.append(self.backend.look_up(self._markov_table, tokens))
                step_logits += self._markov_bias(markov_states[-1])
            tokens = sampler.draw(step_logits.contiguous())

        peaks = peak_probabilities(logits)
        if not self.config.enable_confidence_head:
            return peaks
        if self.config.confidence_head_with_markov:
            slots = torch.cat([slots, torch.stack(markov_states, dim=1).flatten(0, 1)], dim=1)
        scores = self._confidence(slots).float().view(-1, num_drafts)
        return self._calibrate(scores, peaks, sampler).sigmoid()

    def _calibrate(self, scores: Tensor, peaks: Tensor, sampler: Sampler) -> Tensor:
        calibration = self.config.calibration
        head_share = calibration.head_share if calibration else HEAD_SHARE
        scores = peaks.logit(eps=1e-4).lerp(scores, head_share)
        if calibration is None:
            return scores
        greedy, sampled = self._fits[:, : scores.shape[1]]
        warmth = sampler.temperatures().clamp(max=1)[:, None, None]
        slopes, offsets = greedy.lerp(sampled, warmth).unbind(-1)
        return offsets.addcmul(slopes, scores)
