"""vLLM's worker, with the two things that a speculator cannot do by itself."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm.platforms import current_platform
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as UsualWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as UsualWorker


class Worker(UsualWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        runner, config = self.model_runner, self.vllm_config.speculative_config
        usual = runner.rejection_sampler
        if type(usual) is RejectionSampler and usual.watermark_key is None:
            runner.rejection_sampler = OwnDraws(runner.sampler, config, runner.device)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """Tells the scheduler how many rows to verify. An asynchronous one has already decided."""
        drafts, tracker = super().take_draft_token_ids(), self.model_runner.speculator.tracker
        if not (drafts and tracker) or self.vllm_config.scheduler_config.async_scheduling:
            return drafts
        pairs = zip(drafts.req_ids, drafts.draft_token_ids, strict=True)
        return DraftTokenIds(drafts.req_ids, [ids[: tracker.width_for(id_)] for id_, ids in pairs])


class OwnDraws(RejectionSampler):
    """Accepts a draft token when it equals what vLLM would have drawn there without drafts.

    That is as often as rejection sampling accepts a draft without probabilities, but a seed's text
    no longer depends on the drafts, which follow the load.
    """

    def __call__(self, logits: Tensor, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().__call__(logits, input_batch, *args, **kwargs)
        if output.num_nans is not None:  # vLLM counts them by row, and then reads them by request
            before = functional.pad(output.num_nans.cumsum(0), (1, 0))
            first = input_batch.cu_num_logits[:-1]
            output.num_nans = before[first + output.num_sampled] - before[first]
        return output

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        sampler, slots = self.sampler, (expanded_idx_mapping, idx_mapping, idx_mapping_np)
        scores = sampler.apply_sampling_params(
            logits, *slots, pos, draft_sampled, expanded_local_pos, seq_lens_upper_bound_np
        )
        drawn = gumbel_sample(
            scores,
            expanded_idx_mapping,
            sampler.sampling_states.temperature.gpu,
            sampler.sampling_states.seeds.gpu,
            pos,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=sampler.use_fp64_gumbel,
        )
        offsets = torch.arange(self.num_speculative_steps + 1, device=logits.device)
        rows = cu_num_logits[:-1, None] + offsets  # of each request, and some of the next
        is_own, rows = rows < cu_num_logits[1:, None], rows.clamp(max=len(logits) - 1)
        was_foreseen = (drawn[rows[:, :-1]] == draft_sampled[rows[:, 1:]]) & is_own[:, 1:]
        return scores, drawn[rows], 1 + was_foreseen.cumprod(1).sum(1, dtype=torch.int32)
