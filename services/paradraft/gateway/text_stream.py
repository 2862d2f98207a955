"""Tokens to text. Half a character, or what may become a stop string, is held back."""

import codecs
from collections.abc import Collection, Sequence

from paradraft.gateway.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """A character that the last token leaves unfinished is never given."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), hidden: Collection[int] = ()
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in prompt[-_MAX_UNFINISHED_BYTES:]:  # it may end inside a character
            self.push(token)

    def push(self, token: int) -> str:
        return "" if token in self._hidden else self._decoder.decode(self._token_bytes(token))


class StopStrings:
    def __init__(self, stops: Sequence[str], *, keep_stop: bool = False) -> None:
        self.found = False
        self.held_text = ""
        self._stops = stops
        self._keep_stop = keep_stop

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        num_old, text = len(self.held_text), self.held_text + text
        # The first to be complete wins, so that the result does not depend on how text arrives.
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, num_old - len(stop) + 1))) >= 0
        ]
        if matches:
            self.found, self.held_text = True, ""
            end, start = min(matches)
            return text[: end if self._keep_stop else start]
        safe = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self.held_text = text[safe:]
        return text[:safe]
