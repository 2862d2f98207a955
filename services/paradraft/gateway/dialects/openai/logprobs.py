"""Logprobs, in OpenAI's two shapes and in vLLM's for a prompt."""

from collections.abc import Sequence

from paradraft.core.files import Json
from paradraft.core.generation import Logprobs
from paradraft.text.completion import Scored
from paradraft.text.tokenizer import Tokenizer

FLOOR = -9999.0  # JSON has no infinity


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, *, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def for_chat(self, entries: Sequence[Scored]) -> Json:
        content = [
            self._describe(token, chosen) | {"top_logprobs": [self._describe(*one) for one in top]}
            for token, (chosen, top, _), _ in entries
        ]
        return {"content": content, "refusal": None}

    def for_text(self, entries: Sequence[Scored], num_top: int, first_token: int | None) -> Json:
        """`first_token` opens an echoed prompt. Nothing comes before it, so it has no logprobs."""
        rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        if first_token is not None:
            rows.append((self._name(first_token), None, None, 0))
        for token, (chosen, top, _), offset in entries:
            by_name: dict[str, float] = {}
            for other, logprob in [*top[:num_top], (token, chosen)]:
                by_name.setdefault(self._name(other), _floor(logprob))  # names can coincide
            rows.append((self._name(token), _floor(chosen), by_name, offset))
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def for_prompt(
        self, prompt: Sequence[int], logprobs: Sequence[Logprobs], num_top: int
    ) -> list[Json | None]:
        positions: list[Json | None] = [None]
        for token, (chosen, top, own_rank) in zip(prompt[1:], logprobs, strict=True):
            ranked = [(own_rank, (token, chosen)), *enumerate(top[:num_top], 1)]
            positions.append({str(one[0]): self._rank(*one, rank) for rank, one in ranked})
        return positions

    def _rank(self, token: int, logprob: float, rank: int) -> Json:
        return {"logprob": _floor(logprob), "rank": rank, "decoded_token": self._name(token)}

    def _describe(self, token: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": _floor(logprob), "bytes": data}

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._tokenizer.token_text(token)


def _floor(logprob: float) -> float:
    return max(FLOOR, logprob)
