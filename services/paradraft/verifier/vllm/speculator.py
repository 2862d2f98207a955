"""The speculator that vLLM calls after each step, on every tensor-parallel rank."""

import logging
import re
from contextlib import ExitStack, closing
from secrets import token_hex
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from paradraft.core import logs
from paradraft.core.sampling import Sampling
from paradraft.kernels.uploads import upload
from paradraft.learning.recorder import TrafficRecorder
from paradraft.speculation.control.budget import ByWidth
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import StepCosts
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import Brief
from paradraft.speculation.states import STATE_DTYPE
from paradraft.verifier.vllm import side_channel
from paradraft.verifier.vllm.options import (
    CACHE_SALT,
    CALL_OUTLINES,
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
from paradraft.verifier.vllm.step_reading import StepReading
from paradraft.verifier.vllm.tracker import SequenceTracker, Settings

log = logging.getLogger(__name__)

PADDING = 0  # any valid token. vLLM's own -1 would reach the embedding
WARM_UP_ID = re.compile(r"_\w*warmup")
# A first guess, at 8 billion weights on an A100. A plugin cannot time steps before they are served.
FIRST_STEP_SECONDS, ROWS_TO_SATURATE, SECONDS_PER_KEY = 0.012, 150, 1e-7


class Settled(NamedTuple):
    batch: Any  # vLLM's, of the step that was drafted from
    tokens: Tensor  # [requests, the width that its scheduler allows]


class ParadraftSpeculator(BaseSpeculator):
    """Only the first rank has a tracker. The others wait for its drafts, on the CPU.

    Under our worker, `propose` only queues the step's reading, and the worker calls `settle` as the
    next step begins. In between, vLLM streams earlier tokens and plans, while the GPU works.
    """

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        self.tracker: SequenceTracker | None = None
        self.widths: dict[str, int] = {}  # of each request's next draft, with its padding
        self.knows_noise = False  # whether a draft is accepted for equalling vLLM's own draw
        self._device = device
        self._widest = vllm_config.speculative_config.num_speculative_tokens
        self._model = vllm_config.model_config
        self._caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        self._parts = ExitStack()
        self._unsettled: tuple[Any, StepReading | None, int] | None = None
        options = PluginOptions.parse(vllm_config.speculative_config.speculator_options)
        self._has_worker = vllm_config.parallel_config.worker_cls == WORKER_CLASS
        self._defers = self._has_worker and not options.shares_states  # those are read when idle
        if get_tp_group().is_first_rank:
            _show_logs()
            self.tracker = self._make_tracker(vllm_config, options)

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        pass

    def capture(self) -> None:
        pass

    def shutdown(self) -> None:
        self._parts.close()
        super().shutdown()

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        request, params = new_req_data, new_req_data.sampling_params
        self.widths.pop(request.req_id, None)
        if not (self.tracker and params) or WARM_UP_ID.match(request.req_id):
            return
        extras = params.extra_args or {}
        number = extras.get(COUNT_DRAFTS_AS)
        settings = Settings(
            self._choose_sampling(params),
            min(request.prompt_len + params.max_tokens, self._model.max_model_len),
            bool(extras.get(SPECULATION, True)),
            number if isinstance(number, int) else None,
            self._read_brief(request.prompt_len, params.max_tokens, extras),
            frozenset(params.stop_token_ids or ()),
            extras.get(RECORDING, "none"),
            not (params.structured_outputs or params.logit_bias)
            and (self.knows_noise or params.temperature <= 1),
        )
        tokens, num_cached = request.prefill_token_ids, request.num_computed_tokens
        self.tracker.add(request.req_id, tokens, num_cached, settings)

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for request_id in finished_req_ids:
            self.widths.pop(request_id, None)
            if self.tracker:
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
        next_prefill_tokens: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        *_: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **__: Any,
    ) -> Tensor:
        if not dummy_run:
            results = aux_hidden_states or (), num_sampled, num_rejected, last_sampled, seeds
            reading = StepReading(input_batch, *results) if self.tracker else None
            width = self._widest if num_speculative_tokens is None else num_speculative_tokens
            self._unsettled = input_batch, reading, width
        padded = last_sampled.new_full((input_batch.num_reqs, self._widest), PADDING)
        if not self._defers and (settled := self.settle()):
            padded[:, : settled.tokens.shape[1]] = settled.tokens
        return padded

    def settle(self) -> Settled | None:
        """Awaits the step, in our only wait for the GPU, and drafts. None if nothing is drafted."""
        if not self._unsettled:
            return None
        (batch, reading, max_width), self._unsettled = self._unsettled, None
        drafts = {}
        if self.tracker and reading:
            drafts = self.tracker.step(reading.await_requests(), reading.states, max_width)
        drafts = get_tp_group().broadcast_object(drafts)
        self.widths.update({request_id: draft.width for request_id, draft in drafts.items()})
        if not any(draft.tokens for draft in drafts.values()):
            return None
        tokens = np.full((batch.num_reqs, max_width), PADDING)
        for row, request_id in enumerate(batch.req_ids):
            if draft := drafts.get(request_id):
                tokens[row, : len(draft.tokens)] = draft.tokens
        return Settled(batch, upload(tokens, self._device))

    def _choose_sampling(self, params: Any) -> Sampling:
        """Without vLLM's noise, the drafter's likeliest token is the best."""
        if not (self.knows_noise and params.temperature):
            return Sampling(params.temperature, top_k=1)
        top_k = params.top_k if 0 < params.top_k < self._model.get_vocab_size() else 0
        return Sampling(
            params.temperature, params.top_p, top_k, min_p=params.min_p, follows_vllm=True
        )

    def _read_brief(self, num_prompt_tokens: int, max_tokens: int, extras: dict[str, Any]) -> Brief:
        """Under `vllm serve` a client can send anything, and a bad token would end the engine."""
        known = range(self._model.get_vocab_size())

        def as_list(given: Any) -> list[Any]:
            return given[: self._model.max_model_len] if isinstance(given, list) else []

        def as_tokens(given: Any) -> list[int]:
            return [token for token in as_list(given) if type(token) is int and token in known]

        outlines = [[*map(as_tokens, as_list(one))] for one in as_list(extras.get(CALL_OUTLINES))]
        shared = extras if self._caches_prefixes else {}
        party, salt = str(shared.get(PARTY, "")), str(shared.get(CACHE_SALT, token_hex()))
        prediction = as_tokens(extras.get(PREDICTION))
        return Brief(num_prompt_tokens, max_tokens, prediction, party, salt, outlines)

    def _make_tracker(self, config: Any, options: PluginOptions) -> SequenceTracker:
        is_adaptive = not options.fixed_length and self._has_worker
        if not (is_adaptive or options.fixed_length):
            log.warning(
                "Every step verifies %d drafts. For a length that follows the load, add "
                "--worker-cls %s.",
                *(self._widest, WORKER_CLASS),
            )
        widths, states = draft_widths(self._widest) if is_adaptive else [self._widest], None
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


def _guess_step_costs() -> StepCosts:
    sizes = [2**power for power in range(13)]
    by_rows = {rows: FIRST_STEP_SECONDS * (1 + rows / ROWS_TO_SATURATE) for rows in sizes}
    return StepCosts(by_rows, per_key=SECONDS_PER_KEY, sequence_share=0.002)


def _show_logs() -> None:
    """vLLM's processes set up only its own loggers."""
    if not logging.getLogger("paradraft").hasHandlers():
        logs.set_up("plugin")
