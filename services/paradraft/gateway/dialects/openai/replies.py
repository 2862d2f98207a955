"""A job's deltas as OpenAI's response objects and chunks."""

import time
from collections.abc import Sequence
from dataclasses import asdict

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects.base import COMMENT, Event, make_id
from paradraft.gateway.dialects.openai.bodies import ChatBody, CompletionBody
from paradraft.gateway.dialects.openai.logprobs import LogprobWriter
from paradraft.text.completion import ChoiceDelta, Scored, join_deltas
from paradraft.text.message import Call, Delta
from paradraft.text.planning import JobPlan
from paradraft.text.prediction import PredictionCount
from paradraft.text.served_model import ServedModel
from paradraft.text.usage import Usage


def describe_error(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class OpenAiReply:
    def __init__(
        self, body: ChatBody | CompletionBody, model: ServedModel, plan: JobPlan, request_id: str
    ) -> None:
        self._plan, self._body = plan, body
        self._is_chat = isinstance(body, ChatBody)
        self._logprobs = LogprobWriter(model.tokenizer, as_ids=body.return_tokens_as_token_ids)
        self._usage = Usage()
        self._predicted = PredictionCount(plan.prompts[0].request.prediction, plan.num_choices)
        self._opened: set[int] = set()  # the choices that have had a chunk
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._common = {
            "id": request_id,
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }

    def whole(self, pieces: Sequence[ChoiceDelta]) -> Json:
        by_choice = [list[ChoiceDelta]() for _ in range(self._plan.num_choices)]
        for piece in pieces:
            self._count(piece)
            by_choice[piece.choice].append(piece)
        choices = [self._choice(join_deltas(own), is_opening=True) for own in by_choice]
        about_prompt = self._about_prompt(0) if self._is_chat else {}
        return {**self._common, "choices": choices, **about_prompt, **self._totals()}

    def opening(self) -> list[Event]:
        """The openai client expects a chat's choices to appear in order, without logprobs."""
        choices = range(self._body.n) if self._is_chat and self._body.n > 1 else ()
        return [self.events(ChoiceDelta(choice, Delta(), (), (), None))[0] for choice in choices]

    def events(self, piece: ChoiceDelta) -> list[Event]:
        """None for a piece whose text is all held back."""
        body, is_opening = self._body, piece.choice not in self._opened
        self._count(piece)
        has_news = piece.delta or piece.scored or piece.finish_reason or body.return_token_ids
        if not (has_news or is_opening):
            return []
        chunk = {**self._common, "choices": [self._choice(piece, is_opening=is_opening)]}
        if self._is_chat and not self._opened:
            chunk |= self._about_prompt(0)
        self._opened.add(piece.choice)
        if body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._count_tokens()
        elif body.stream_options.include_usage:
            chunk["usage"] = None
        return [Event(chunk)]

    def heartbeat(self) -> Event:
        return COMMENT

    def closing(self, error: ApiError | None) -> list[Event]:
        if error:
            return [Event(describe_error(error)), Event("[DONE]")]
        if self._body.stream_options.include_usage or self._body.return_metrics:
            return [Event({**self._common, "choices": [], **self._totals()}), Event("[DONE]")]
        return [Event("[DONE]")]

    def _count(self, piece: ChoiceDelta) -> None:
        self._usage.count(piece)
        if self._body.prediction:
            self._predicted.count(piece.choice, piece.tokens)

    def _totals(self) -> Json:
        totals = {"usage": self._count_tokens()}
        if self._body.return_metrics:
            totals["metrics"] = {"speculative_decoding": asdict(self._usage.speculation)}
        return totals

    def _count_tokens(self) -> Json:
        prompts = self._plan.prompts
        num_prompt_tokens = sum(len(prompt.request.prompt) for prompt in prompts)
        details = Json()
        if self._body.prediction:
            details["accepted_prediction_tokens"] = self._predicted.num_accepted
            details["rejected_prediction_tokens"] = self._predicted.num_rejected
        if self._usage.num_reasoning_tokens:
            details["reasoning_tokens"] = self._usage.num_reasoning_tokens
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": self._usage.num_tokens,
            "total_tokens": num_prompt_tokens + self._usage.num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(p.num_cached_tokens for p in prompts)},
            **({"completion_tokens_details": details} if details else {}),
        }

    def _choice(self, piece: ChoiceDelta, *, is_opening: bool) -> Json:
        body = self._body
        if isinstance(body, ChatBody):
            message = self._message(piece.delta, is_opening=is_opening)
            is_scored = body.logprobs and piece.tokens
            logprobs = self._logprobs.for_chat(piece.scored) if is_scored else None
            fields = {"delta" if self._body.stream else "message": message, "logprobs": logprobs}
        else:
            fields = self._text(body, piece, is_opening=is_opening)
        token_ids = {"token_ids": piece.tokens} if body.return_token_ids else {}
        return {"index": piece.choice, **fields, **token_ids, "finish_reason": piece.finish_reason}

    def _message(self, delta: Delta, *, is_opening: bool) -> Json:
        message: Json = {"role": "assistant"} if is_opening else {}
        message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(*numbered) for numbered in delta.calls.items()]
        return message

    def _call(self, number: int, call: Call) -> Json:
        function = {"arguments": call.arguments}
        described: Json = {"index": number} if self._body.stream else {}
        if call.name:
            described |= {"id": make_id("call"), "type": "function"}
            function = {"name": call.name, **function}
        return {**described, "function": function}

    def _text(self, body: CompletionBody, piece: ChoiceDelta, *, is_opening: bool) -> Json:
        prompt = self._plan.prompt_of(piece.choice)
        text, scored, first_token = piece.delta.content, piece.scored, None
        if is_opening and body.echo:
            first_token, *others = prompt.request.prompt
            text = prompt.echo.text + text
            scored = [*map(Scored, others, prompt.logprobs, prompt.echo.offsets[1:]), *scored]
        logprobs = None
        if body.logprobs is not None:
            logprobs = self._logprobs.for_text(scored, body.logprobs, first_token)
        about_prompt = self._about_prompt(piece.choice) if is_opening else {}
        return {"text": text, "logprobs": logprobs, **about_prompt}

    def _about_prompt(self, choice: int) -> Json:
        prompt, fields = self._plan.prompt_of(choice), Json()
        tokens, num_top = prompt.request.prompt, self._body.prompt_logprobs
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = tokens
        if num_top is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(tokens, prompt.logprobs, num_top)
        return fields
