"""Tokens to text. Half a character, or what may become a stop string, is held back."""

import codecs
from collections.abc import Collection, Sequence

from paradraft.text.tokenizer import Tokenizer

_MAX_UNFINISHED_BYTES = 3
_SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """A character that the last token leaves unfinished is never given."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), hidden: Collection[int] = ()
    ) -> None:
        """Without a `prompt` to go on from, its text is what the tokenizer's `decode` gives."""
        self._token_bytes = tokenizer.token_bytes
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_first = not prompt
        for token in prompt[-_MAX_UNFINISHED_BYTES:]:  # it may end inside a character
            self.push(token)

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        is_first, self._is_first = self._is_first, False
        return self._decoder.decode(self._token_bytes(token, is_first))


class HiddenStops:
    """Lets a stop string name special tokens that the text leaves out.

    Each gets a sign that no decoded text can hold, half of a surrogate pair, until the stops have
    been looked for.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], hidden: Collection[int]) -> None:
        joined = "\0".join(stops)
        named = [token for token in hidden if stops and tokenizer.token_text(token) in joined]
        named.sort(key=lambda token: -len(tokenizer.token_text(token)))
        self.signs = dict(zip(named, map(chr, _SURROGATES), strict=False))
        self.stops = {stop: stop for stop in stops}  # as given, by each way to find them
        for stop in stops:  # the model may also spell one out
            signed = stop
            for token, sign in self.signs.items():
                signed = signed.replace(tokenizer.token_text(token), sign)
            self.stops[signed] = stop

    def without_signs(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self.signs else text


class StopStrings:
    def __init__(self, stops: Collection[str], *, keep_stop: bool = False) -> None:
        self.found = ""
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
            end, start = min(matches)
            self.found, self.held_text = text[start:end], ""
            return text[: end if self._keep_stop else start]
        safe = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self.held_text = text[safe:]
        return text[:safe]
