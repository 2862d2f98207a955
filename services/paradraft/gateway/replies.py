"""A job's deltas as OpenAI's response objects and chunks."""

import time
import uuid
from collections.abc import Sequence

from paradraft.gateway.bodies.chat import ChatBody
from paradraft.gateway.bodies.schema import Json
from paradraft.gateway.bodies.text import CompletionBody
from paradraft.gateway.completion import ChoiceDelta
from paradraft.gateway.job import Job
from paradraft.gateway.logprobs import LogprobWriter, Scored
from paradraft.gateway.message_parser import Call, Delta
from paradraft.gateway.served_model import ServedModel
from paradraft.gateway.usage import Usage


class Reply:
    def __init__(self, job: Job, model: ServedModel, request_id: str) -> None:
        self._job, self._body = job, job.body
        self._is_chat = isinstance(job.body, ChatBody)
        self._logprobs = LogprobWriter(model.tokenizer, as_ids=job.body.return_tokens_as_token_ids)
        self._usage = Usage(job)
        self._opened: set[int] = set()  # the choices that have had a chunk

        self.is_stream = job.body.stream
        self.id = request_id
        kind = "chat.completion.chunk" if self.is_stream else "chat.completion"
        self._common = {
            "id": self.id,
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": job.body.model or model.names[0],
        }

    def whole(self, pieces: Sequence[ChoiceDelta]) -> Json:
        by_choice = [list[ChoiceDelta]() for _ in range(self._job.num_choices)]
        for piece in pieces:
            self._usage.count(piece)
            by_choice[piece.choice].append(piece)
        choices = [self._choice(_join(own), is_opening=True) for own in by_choice]
        about_prompt = self._about_prompt(0) if self._is_chat else {}
        return {**self._common, "choices": choices, **about_prompt, **self._totals()}

    def count_logprobs(self, pieces: Sequence[ChoiceDelta]) -> int:
        """Roughly, how many these pieces would add to the reply."""
        opening = {piece.choice for piece in pieces} - self._opened
        positions = [entry.logprobs for piece in pieces for entry in piece.scored]
        positions += [one for choice in opening for one in self._job.prompt_of(choice).logprobs]
        return len(positions) and len(positions) * (1 + len(positions[0].top))

    def announcements(self) -> list[ChoiceDelta]:
        """The openai client expects a chat's choices to appear in order, without logprobs."""
        choices = range(self._body.n) if self._is_chat and self._body.n > 1 else ()
        return [ChoiceDelta(choice, Delta(), (), (), None) for choice in choices]

    def chunk(self, piece: ChoiceDelta) -> Json | None:
        """None for a piece whose text is all held back."""
        body, is_opening = self._body, piece.choice not in self._opened
        self._usage.count(piece)
        has_news = piece.delta or piece.scored or piece.finish_reason or body.return_token_ids
        if not (has_news or is_opening):
            return None
        chunk = {**self._common, "choices": [self._choice(piece, is_opening=is_opening)]}
        if self._is_chat and not self._opened:
            chunk |= self._about_prompt(0)
        self._opened.add(piece.choice)
        if body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage.describe_tokens()
        elif body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def last_chunk(self) -> Json | None:
        is_wanted = self._body.stream_options.include_usage or self._body.return_metrics
        return {**self._common, "choices": [], **self._totals()} if is_wanted else None

    def _totals(self) -> Json:
        usage = self._usage
        metrics = {"metrics": usage.describe_speculation()} if self._body.return_metrics else {}
        return {"usage": usage.describe_tokens(), **metrics}

    def _choice(self, piece: ChoiceDelta, *, is_opening: bool) -> Json:
        body = self._body
        if isinstance(body, ChatBody):
            message = self._message(piece.delta, is_opening=is_opening)
            is_scored = body.logprobs and piece.tokens
            logprobs = self._logprobs.for_chat(piece.scored) if is_scored else None
            fields = {"delta" if self.is_stream else "message": message, "logprobs": logprobs}
        else:
            fields = self._text(body, piece, is_opening=is_opening)
        token_ids = {"token_ids": piece.tokens} if body.return_token_ids else {}
        return {"index": piece.choice, **fields, **token_ids, "finish_reason": piece.finish_reason}

    def _message(self, delta: Delta, *, is_opening: bool) -> Json:
        message: Json = {"role": "assistant"} if is_opening else {}
        message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [self._call(*numbered) for numbered in delta.calls.items()]
        return message

    def _call(self, number: int, call: Call) -> Json:
        function = {"arguments": call.arguments}
        described: Json = {"index": number} if self.is_stream else {}
        if call.name:
            described |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            function = {"name": call.name, **function}
        return {**described, "function": function}

    def _text(self, body: CompletionBody, piece: ChoiceDelta, *, is_opening: bool) -> Json:
        prompt = self._job.prompt_of(piece.choice)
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
        prompt, fields = self._job.prompt_of(choice), Json()
        tokens, num_top = prompt.request.prompt, self._body.prompt_logprobs
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = tokens
        if num_top is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(tokens, prompt.logprobs, num_top)
        return fields


def _join(pieces: Sequence[ChoiceDelta]) -> ChoiceDelta:
    delta = Delta()
    for piece in pieces:
        delta.extend(piece.delta)
    tokens = [token for piece in pieces for token in piece.tokens]
    scored = [entry for piece in pieces for entry in piece.scored]
    return pieces[-1]._replace(delta=delta, tokens=tokens, scored=scored)
