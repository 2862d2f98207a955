"""One choice's message, piece by piece, as the verifier's tokens arrive."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from paradraft.core.generation import FinishReason, Logprobs, Output
from paradraft.text.message import Delta
from paradraft.text.message_parser import MessageParser
from paradraft.text.planning import JobPlan
from paradraft.text.text_stream import Detokenizer, HiddenStops, StopStrings
from paradraft.text.tokenizer import Tokenizer


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    text_offset: int  # characters before it in the choice's text


class ChoiceDelta(NamedTuple):
    """What one step added to one choice."""

    choice: int
    delta: Delta
    tokens: Sequence[int]
    scored: Sequence[Scored]  # the same tokens, if logprobs are asked for
    finish_reason: FinishReason | Literal["tool_calls"] | None
    num_draft_tokens: int = 0
    num_reasoning_tokens: int = 0
    stop_string: str = ""  # that ended it


def join_deltas(parts: Sequence[ChoiceDelta]) -> ChoiceDelta:
    """All of one choice's, as one."""
    delta = Delta()
    for part in parts:
        delta.extend(part.delta)
    tokens = [token for part in parts for token in part.tokens]
    scored = [entry for part in parts for entry in part.scored]
    return parts[-1]._replace(delta=delta, tokens=tokens, scored=scored)


class Completion:
    def __init__(self, plan: JobPlan, choice: int, tokenizer: Tokenizer) -> None:
        params, prompt = plan.job.params, plan.prompt_of(choice)
        tags = tokenizer.find_tags(plan.expected.markup).values()
        hidden = tokenizer.special_ids.difference(tags) if params.skip_special_tokens else ()
        self.tokens: list[int] = []
        self.has_spent_budget = False  # in the last step, whose other tokens were dropped
        self._choice = choice
        self._budget, self._max_tokens = plan.budget, prompt.request.max_tokens
        self._params = params
        before = () if plan.begins_text else prompt.request.prompt
        self._detokenizer = Detokenizer(tokenizer, before, hidden)
        self._hidden = HiddenStops(tokenizer, params.stop, hidden)
        self._stops = StopStrings(self._hidden.stops, keep_stop=params.include_stop_str_in_output)
        self._parser = MessageParser(plan.expected)
        self._num_reasoning_tokens, self._num_characters = 0, len(prompt.echo.text)

    def push(self, output: Output) -> ChoiceDelta:
        tokens, scored, reason = output.tokens, [], output.finish_reason
        self.has_spent_budget, num_reasoned = False, self._num_reasoning_tokens
        # One at a time, so that a stop inside an accepted draft counts as in plain decoding.
        for count, token in enumerate(output.tokens, 1):
            if output.logprobs:
                scored.append(Scored(token, output.logprobs[count - 1], self._num_characters))
            is_last = bool(reason) and count == len(tokens)
            is_stop_token = is_last and reason == "stop"
            is_shown = not is_stop_token or self._params.include_stop_str_in_output
            text = self._read(token) if is_shown else ""
            if self._stops.found or self._parser.is_done:
                tokens, reason = tokens[:count], "stop"
                break
            if text and not is_last and self._must_stop_reasoning():  # not within a character
                tokens, reason, self._budget = tokens[:count], None, None
                self.has_spent_budget = True
                break
        if reason:
            is_by_client = self._stops.found or {*tokens[-1:]} & {*self._params.stop_token_ids}
            is_cut = reason == "length" or bool(is_by_client)
            self._parser.end(self._hidden.without_signs(self._stops.held_text), is_cut=is_cut)
        has_called = reason == "stop" and self._parser.message.has_made_calls
        return ChoiceDelta(
            self._choice,
            self._parser.take(),
            tokens,
            scored,
            "tool_calls" if has_called else reason,
            output.num_draft_tokens,
            self._num_reasoning_tokens - num_reasoned,
            self._hidden.stops.get(self._stops.found, ""),
        )

    def _read(self, token: int) -> str:
        text = self._detokenizer.push(token)
        self.tokens.append(token)
        self._num_characters += len(text)
        self._num_reasoning_tokens += self._parser.message.is_thinking
        may_stop = len(self.tokens) > self._params.min_tokens
        certain = self._stops.push(self._hidden.signs.get(token, text), may_stop=may_stop)
        self._parser.push(self._hidden.without_signs(certain))
        return text

    def _must_stop_reasoning(self) -> bool:
        return bool(
            (budget := self._budget)
            and self._parser.message.is_thinking
            and self._num_reasoning_tokens >= budget.num_tokens
            and len(self.tokens) + len(budget.ending) < self._max_tokens
        )
