"""Drives vLLM as the verifier's service drives the native engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.metrics.loggers import StatLoggerBase

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import BrokenModelError, UserError
from paradraft.core.generation import FinishReason, Output, Request
from paradraft.speculation.remote.manager import BetweenSteps
from paradraft.speculation.speculator import SpeculationStatus
from paradraft.verifier.grammar import Grammar
from paradraft.verifier.interface import Status
from paradraft.verifier.stats import EngineStats
from paradraft.verifier.vllm import translation
from paradraft.verifier.vllm.side_channel import SideChannel

_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "stop", "length": "length"}


@dataclass
class _Open:
    request: Request
    num_tokens: int  # with the prompt


class _SchedulerWatch(StatLoggerBase):
    def __init__(self, *_: Any) -> None:
        self.stats = EngineStats()
        self.num_running, self.kv_cache_usage = 0, 0.0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if latest := scheduler_stats:
            self.num_running, self.kv_cache_usage = latest.num_running_reqs, latest.kv_cache_usage
            self.stats.preemptions += latest.num_preempted_reqs
            self.stats.prefix_cache_queries += latest.prefix_cache_stats.queries
            self.stats.prefix_cache_hits += latest.prefix_cache_stats.hits

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    name, is_bit_exact = "vllm", False

    def __init__(self, config: Any, eos_tokens: frozenset[int], plugin: SideChannel | None) -> None:
        self.vocab_size = config.model_config.get_vocab_size()
        self.eos_tokens = eos_tokens
        self.plugin = plugin
        self._watch = _SchedulerWatch()
        self._vllm = LLMEngine.from_vllm_config(config, stat_loggers=[lambda *_: self._watch])
        self.max_model_len = self._vllm.model_config.max_model_len
        self._open: dict[int, _Open] = {}
        self._refusals: list[Output] = []
        self._of_plugin = (
            EngineStats(),
            SpeculationStatus(choice=DrafterChoice("" if plugin else "none")),
        )

    @property
    def num_unfinished(self) -> int:
        return len(self._open) + len(self._refusals)

    def close(self) -> None:
        self._vllm.engine_core.shutdown()

    def switch_drafter(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        if self.plugin:
            self.plugin.switch_drafter(choice)
        elif choice.source != "none":
            raise UserError("vLLM was started without speculation, and cannot take it up.")

    def status(self) -> Status:
        if check_core := getattr(self._vllm.engine_core, "ensure_alive", None):
            check_core()  # if it has a process of its own
        if self.plugin:
            with suppress(OSError):  # the last figures will do
                self._of_plugin = self.plugin.status()
        (drafts, speculation), watch = self._of_plugin, self._watch
        stats = replace(
            watch.stats,
            drafts=drafts.drafts,
            verified_by_position=drafts.verified_by_position,
            accepted_by_position=drafts.accepted_by_position,
            accepted_by_source=drafts.accepted_by_source,
            recording=drafts.recording,
        )
        if not self._open:  # vLLM's latest figures come only with the next step
            return Status(0, 0, stats, speculation)
        return Status(
            min(watch.num_running, len(self._open)), watch.kv_cache_usage, stats, speculation
        )

    def validate(self, request: Request) -> None:
        request.check(self.vocab_size, self.max_model_len)
        translation.check_request(request, self.max_model_len)

    def add(self, sequence_id: int, request: Request, grammar: Grammar | None = None) -> None:
        try:
            params = translation.as_params(request, sequence_id, self.eos_tokens)
            prompt = translation.as_prompt(request)
            self._vllm.add_request(str(sequence_id), prompt, params, priority=request.priority)
        except (VLLMClientError, ValueError) as error:
            refusal = UserError(f"vLLM refuses: {error}")
            self._refusals.append(Output(sequence_id, (), None, error=refusal))
            return
        self._open[sequence_id] = _Open(request, len(request.prompt) + len(request.generated))
        self._watch.stats.prompt_tokens += len(request.prompt)

    def remove(self, sequence_id: int) -> None:
        if self._open.pop(sequence_id, None):
            self._vllm.abort_request([str(sequence_id)])

    def step(self, emit: Callable[[list[Output]], object]) -> None:
        if self._refusals:
            refusals, self._refusals = self._refusals, []
            emit(refusals)
        elif self._open:
            results = {int(result.request_id): result for result in self._vllm.step()}
            results = {number: result for number, result in results.items() if number in self._open}
            counts = self._count_drafts(list(results))
            outputs = [self._read(n, result, counts.get(n, 0)) for n, result in results.items()]
            emit([output for output in outputs if output.has_news])

    def _count_drafts(self, numbers: list[int]) -> dict[int, int]:
        asking = [number for number in numbers if self._open[number].request.counts_drafts]
        if asking and self.plugin:
            with suppress(OSError):
                places = [(number, self._open[number].num_tokens) for number in asking]
                return dict(zip(asking, self.plugin.draft_counts(places), strict=True))
        return {}

    def _read(self, sequence_id: int, result: Any, num_draft_tokens: int) -> Output:
        if result.metrics.is_corrupted:
            self.remove(sequence_id)
            return Output(sequence_id, (), None, error=BrokenModelError())
        sequence, (choice,) = self._open[sequence_id], result.outputs
        request, reason = sequence.request, _FINISH_REASONS.get(choice.finish_reason)
        tokens = list(choice.token_ids) if request.max_tokens else []
        sequence.num_tokens += len(tokens)
        self._watch.stats.generation_tokens += len(tokens)
        if result.finished:
            del self._open[sequence_id]
        of_prompt = (result.prompt_logprobs or [])[1:], request.prompt[1:]
        return Output(
            sequence_id,
            tokens,
            reason if request.max_tokens else reason and "length",
            translation.read_logprobs(choice.logprobs, tokens, request.num_logprobs),
            translation.read_logprobs(*of_prompt, request.num_prompt_logprobs),
            result.num_cached_tokens or 0,
            num_draft_tokens and max(num_draft_tokens, len(tokens) - 1),
            UserError(f"vLLM ended the request: {choice.finish_reason}.")
            if result.finished and not reason
            else None,
        )
