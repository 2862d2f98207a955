"""One request's text, piece by piece, as the verifier's tokens arrive."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from paradraft.gateway.logprobs import Scored
from paradraft.gateway.text_stream import Detokenizer, StopStrings
from paradraft.gateway.verifier_client import Step
from paradraft.generation import FinishReason


class Piece(NamedTuple):
    text: str
    num_tokens: int  # so far
    finish_reason: FinishReason | None
    scored: Sequence[Scored] = ()  # the step's tokens, if logprobs are asked for


async def complete(
    steps: AsyncGenerator[Step],
    decode: Callable[[list[int]], str],
    prompt: Sequence[int],
    stop_strings: Sequence[str],
) -> AsyncGenerator[Piece]:
    """A piece for each step. Ending early, or being closed, cancels the verifier's work."""
    detokenizer, stops = Detokenizer(decode, prompt), StopStrings(stop_strings)
    num_tokens = num_characters = 0
    async with aclosing(steps):
        async for tokens, finish_reason, logprobs in steps:
            text, scored = "", []
            # One at a time, so that a stop inside an accepted draft counts as in plain decoding.
            for index, token in enumerate(tokens, 1):
                num_tokens += 1
                if logprobs:
                    scored.append(Scored(token, logprobs[index - 1], num_characters))
                if finish_reason != "stop" or index < len(tokens):  # end of sequence is not text
                    num_characters += len(decoded := detokenizer.push(token))
                    text += stops.push(decoded)
                if stops.found:
                    break
            if finish_reason and not stops.found:
                text += stops.push(detokenizer.held_text()) + stops.held_text
            yield Piece(text, num_tokens, "stop" if stops.found else finish_reason, scored)
            if stops.found or finish_reason:
                return
