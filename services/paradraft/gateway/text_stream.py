"""Tokens to text. Half a character, or what may become a stop string, is held back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """Like tokenizers' DecodeStream, which cannot give up what it holds when a stream ends."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        # Some tokenizers drop a leading space, so tokens are decoded after those before them.
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith(_INCOMPLETE):
            self._context = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.held_text()
        if not text or text.endswith(_INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def held_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self.held_text = ""
        self._stops = stops

    def push(self, text: str) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        text = self.held_text + text
        # The first to be complete wins, so that the result does not depend on how text arrives.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.found, self.held_text = True, ""
            return text[: min(matches)[1]]
        safe = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self.held_text = text[safe:]
        return text[:safe]
