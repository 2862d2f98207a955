"""Generated tokens' logprobs, in OpenAI's two shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from paradraft.gateway.tokenizer import Tokenizer
from paradraft.generation import Logprobs

FLOOR = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    token: int
    logprobs: Logprobs
    text_offset: int  # characters generated before it


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, *, is_chat: bool, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids
        self.write = self._for_chat if is_chat else self._for_text

    def _for_chat(self, entries: Sequence[Scored]) -> dict[str, Any]:
        content = [
            self._describe(token, chosen) | {"top_logprobs": [self._describe(*one) for one in top]}
            for token, (chosen, top), _ in entries
        ]
        return {"content": content, "refusal": None}

    def _for_text(self, entries: Sequence[Scored]) -> dict[str, Any]:
        alternatives = []
        for token, (chosen, top), _ in entries:
            by_name: dict[str, float] = {}
            for other, logprob in [*top, (token, chosen)]:  # parts of characters can share a name
                by_name.setdefault(self._name(other), _floor(logprob))
            alternatives.append(by_name)
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [_floor(entry.logprobs.chosen) for entry in entries],
            "top_logprobs": alternatives,
            "text_offset": [entry.text_offset for entry in entries],
        }

    def _describe(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": _floor(logprob), "bytes": data}

    def _name(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        return self._tokenizer.token_bytes(token).decode(errors="replace")


def _floor(logprob: float) -> float:
    return max(FLOOR, logprob)  # in this order, NaN becomes the floor too
