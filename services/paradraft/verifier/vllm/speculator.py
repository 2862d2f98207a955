"""The speculator that vLLM calls after each step, on every tensor-parallel rank."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from secrets import token_hex
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from paradraft.core import logs
from paradraft.kernels.reference.sampling import upload
from paradraft.learning.recorder import TrafficRecorder
from paradraft.speculation.control.budget import ByWidth
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import StepCosts
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import STATE_DTYPE, Brief
from paradraft.verifier.vllm import side_channel
from paradraft.verifier.vllm.options import (
    CACHE_SALT,
    COUNT_DRAFTS_AS,
    PARTY,
    PREDICTION,
    RECORDING,
    SPECULATION,
    WORKER_CLASS,
    PluginOptions,
    draft_widths,
)
from paradraft.verifier.vllm.state_cache import StateCache
from paradraft.verifier.vllm.tracker import SequenceTracker, Settings, Stepped

log = logging.getLogger(__name__)

PADDING = 0  # any valid token. vLLM's own -1 would reach the embedding
WARM_UP_ID = re.compile(r"_\w*warmup")
# A first guess, at 8 billion weights on an A100. A plugin cannot time steps before they are served.
FIRST_STEP_SECONDS, ROWS_TO_SATURATE, SECONDS_PER_KEY = 0.012, 150, 1e-7


class ParadraftSpeculator(BaseSpeculator):
    """Only the first rank has a tracker. The others wait for its drafts, on the CPU."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self.tracker: SequenceTracker | None = None
        self._device = device
        self._widest = vllm_config.speculative_config.num_speculative_tokens
        self._model = vllm_config.model_config
        self._caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        self._parts = ExitStack()
        if get_tp_group().is_first_rank:
            _show_logs()
            self.tracker = self._make_tracker(vllm_config)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def shutdown(self) -> None:
        self._parts.close()
        super().shutdown()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        request, params = new_req_data, new_req_data.sampling_params
        if not (self.tracker and params) or WARM_UP_ID.match(request.req_id):
            return
        extras = params.extra_args or {}
        number = extras.get(COUNT_DRAFTS_AS)
        settings = Settings(
            params.temperature,
            min(request.prompt_len + params.max_tokens, self._model.max_model_len),
            bool(extras.get(SPECULATION, True)),
            number if isinstance(number, int) else None,
            self._read_brief(request.prompt_len, params.max_tokens, extras),
            params.stop_token_ids or (),
            extras.get(RECORDING, "none"),
            # The drafter lacks vLLM's noise, which decides at a high temperature.
            not (params.structured_outputs or params.logit_bias or params.temperature > 1),
        )
        tokens, num_cached = request.prefill_token_ids, request.num_computed_tokens
        self.tracker.add(request.req_id, tokens, num_cached, settings)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        if self.tracker:
            for request_id in finished_req_ids:
                self.tracker.finish(request_id)

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        *_: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> Tensor:
        drafts: Sequence[Sequence[int]] = [()] * input_batch.num_reqs
        if not dummy_run:
            if self.tracker:
                batch = _read_batch(input_batch, num_sampled, num_rejected, last_sampled)
                width = self._widest if num_speculative_tokens is None else num_speculative_tokens
                by_request = self.tracker.step(batch, aux_hidden_states or (), width)
                drafts = [by_request.get(request_id, ()) for request_id in input_batch.req_ids]
            drafts = get_tp_group().broadcast_object(drafts)
        padded = [[*draft, *[PADDING] * (self._widest - len(draft))] for draft in drafts]
        return upload(padded, self._device).view(-1, self._widest)

    def _read_brief(self, num_prompt_tokens: int, max_tokens: int, extras: dict[str, Any]) -> Brief:
        """Under `vllm serve` a client can send anything, and a bad token would end the engine."""
        given, known = extras.get(PREDICTION), range(self._model.get_vocab_size())
        listed = given[: self._model.max_model_len] if isinstance(given, list) else []
        prediction = [token for token in listed if type(token) is int and token in known]
        shared = extras if self._caches_prefixes else {}
        party, salt = shared.get(PARTY, ""), shared.get(CACHE_SALT, token_hex())
        return Brief(num_prompt_tokens, max_tokens, prediction, str(party), str(salt))

    def _make_tracker(self, config: Any) -> SequenceTracker:
        options = PluginOptions.parse(config.speculative_config.speculator_options)
        widths, states = draft_widths(self._widest), None
        if taps := options.tap_layers:
            width = self._model.get_hidden_size()
            num_rows = options.state_cache_bytes // (len(taps) * width * STATE_DTYPE.itemsize)
            num_rows = max(num_rows, config.scheduler_config.max_num_batched_tokens)
            states = StateCache(num_rows, len(taps), width, self._device)
        costs, vocab_size = _guess_step_costs(), self._model.get_vocab_size()
        driver = Driver(vocab_size, lambda: LengthController(costs, ByWidth(widths)))
        tracker = SequenceTracker(driver, widths, taps, states)
        if options.recording:
            recorder = self._parts.enter_context(closing(TrafficRecorder(options.recording)))
            driver.recorder, tracker.stats.recording = recorder, recorder.stats
        is_adaptive = not options.fixed_length and self._can_follow_load(config)
        self._parts.enter_context(closing(driver)).connect(
            options.drafter_address,
            model=self._model.model,
            fingerprint=options.fingerprint,
            layers=taps,
            device=self._device,
            lookup=options.lookup,
            timeout_ms=options.draft_timeout_ms,
            transport=options.transport,
            fixed_length=None if is_adaptive else self._widest,
        )
        if options.side_channel_key:
            shared = states if options.shares_states else None
            server = side_channel.serve(options.side_channel_key, tracker, shared)
            self._parts.enter_context(closing(server))
        return tracker

    def _can_follow_load(self, config: Any) -> bool:
        has_worker = config.parallel_config.worker_cls == WORKER_CLASS
        if has_worker and not config.scheduler_config.async_scheduling:
            return True
        log.warning(
            "Every step verifies %d drafts. For a length that follows the load, add "
            "--worker-cls %s --no-async-scheduling.",
            *(self._widest, WORKER_CLASS),
        )
        return False


def _read_batch(
    batch: Any, num_sampled: Tensor, num_rejected: Tensor, last_sampled: Tensor
) -> list[Stepped]:
    """With one wait for the GPU. The batch's arrays on the host may be a step ahead."""
    count = batch.num_reqs
    starts = batch.positions[batch.query_start_loc[:count]]
    columns = [starts, num_sampled, num_rejected, last_sampled[batch.idx_mapping, 0]]
    parts = [*columns, batch.input_ids[: batch.num_tokens]]
    values = torch.cat([part.long() for part in parts]).tolist()
    tokens, bounds = values[len(columns) * count :], batch.query_start_loc_np.tolist()
    draft_rows, stepped = batch.num_draft_tokens_per_req, []
    for index, request_id in enumerate(batch.req_ids):
        start, has_sampled, rejected, last = values[index : len(columns) * count : count]
        stepped.append(
            Stepped(
                request_id,
                first_row=bounds[index],
                start=start,
                tokens=tokens[bounds[index] : bounds[index + 1] - rejected],
                sampled=last if has_sampled else None,
                num_draft_rows=0 if draft_rows is None else int(draft_rows[index]),
                is_decoding=not batch.is_prefilling_np[index],
            )
        )
    return stepped


def _guess_step_costs() -> StepCosts:
    sizes = [2**power for power in range(13)]
    by_rows = {rows: FIRST_STEP_SECONDS * (1 + rows / ROWS_TO_SATURATE) for rows in sizes}
    return StepCosts(by_rows, per_key=SECONDS_PER_KEY, sequence_share=0.002)


def _show_logs() -> None:
    """vLLM's processes set up only its own loggers."""
    if not logging.getLogger("paradraft").hasHandlers():
        logs.set_up("plugin")
