"""One request's progress through the engine."""

from dataclasses import dataclass
from functools import cached_property

from paradraft.core.generation import FinishReason, Request
from paradraft.inference.cached_text import CachedText
from paradraft.speculation.interface import NO_DRAFT, Brief, Draft
from paradraft.verifier.native.logits_processor import LogitsProcessor


@dataclass(eq=False)
class SequenceState(CachedText):
    """Its `tokens` are the committed ones, the prompt's included."""

    id: int
    request: Request
    stop_tokens: frozenset[int]
    arrival: int = 0  # its place in the order in which they came
    num_expected_hits: int = 0  # tokens that were cached when it began to wait
    num_cached: int | None = None  # prompt tokens that it did not have to read, once it has run
    overtaken_at: int = 0  # how far it had got when another had read further
    was_preempted: bool = False
    keeps_its_blocks: bool = False  # it came back only by its turn, so it could lose them for ever
    num_scored: int = 0  # prompt tokens whose logprobs have been given
    processor: LogitsProcessor | None = None
    draft: Draft = NO_DRAFT
    finish_reason: FinishReason | None = None

    @cached_property
    def brief(self) -> Brief:
        request = self.request
        party = request.party if request.speculation else ""
        return Brief(
            *(len(request.prompt), request.max_tokens, request.prediction),
            *(party, self.cache_salt, request.call_outlines),
        )

    @cached_property
    def max_length(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens

    @property
    def num_remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def is_scoring_prompt(self) -> bool:
        request = self.request
        return request.num_prompt_logprobs is not None and self.num_scored < len(request.prompt) - 1

    @property
    def num_skippable(self) -> int:
        return self.num_scored if self.is_scoring_prompt else len(self.tokens) - 1

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        if self.processor:
            self.processor.advance(token)
        if token in self.stop_tokens and not self._is_text_of_grammar(token):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _is_text_of_grammar(self, token: int) -> bool:
        """A model's end token may be plain text too, and must not end a JSON string half way."""
        grammar = self.processor and self.processor.grammar
        return bool(grammar and not grammar.is_complete and token not in self.request.stop_tokens)
