"""vLLM's worker, with what a speculator cannot do by itself."""

from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from vllm.platforms import current_platform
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
            runner.speculator.knows_noise = not runner.sampler.use_fp64_gumbel
            # It has other noise, so a step without drafts would make good guesses look wrong.
            runner.sampler.use_flashinfer = False

    def execute_model(self, scheduler_output: Any) -> Any:
        self._settle()
        return super().execute_model(narrow(scheduler_output, self.model_runner.speculator.widths))

    def take_draft_token_ids(self) -> Any:
        self._settle()
        return super().take_draft_token_ids()

    @torch.inference_mode()
    def _settle(self) -> None:
        """Puts the drafts where the runner has put the padding that `propose` gave it."""
        runner = self.model_runner
        if settled := runner.speculator.settle():
            batch, tokens = settled
            runner.req_states.draft_tokens[batch.idx_mapping, : tokens.shape[1]] = tokens
            if batch.has_structured_output_reqs:
                runner.draft_tokens_handler.set_draft_tokens(batch, tokens)


def narrow(plan: Any, widths: dict[str, int]) -> Any:
    """Leaves out the draft rows that do not pay. The scheduler takes them as rejected.

    It plans the widest drafts before any exist, and keeps its own plan to count them by.
    """
    narrowed = copy(plan)
    narrowed.scheduled_spec_decode_tokens = {}
    narrowed.num_scheduled_tokens = num_rows = dict(plan.num_scheduled_tokens)
    for request_id, planned in plan.scheduled_spec_decode_tokens.items():
        if kept := planned[: widths.get(request_id)]:
            narrowed.scheduled_spec_decode_tokens[request_id] = kept
        num_rows[request_id] -= len(planned) - len(kept)
    narrowed.total_num_scheduled_tokens = sum(num_rows.values())
    return narrowed


class OwnDraws(RejectionSampler):
    """Accepts a draft token when it equals what vLLM would have drawn there without drafts.

    So a drafter that draws with the same noise is right more often, and a seed's text does not
    depend on the drafts, which follow the load.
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
