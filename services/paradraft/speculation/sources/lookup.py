"""Drafting from a request's own text: what followed the same tokens last time may follow again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from paradraft.core.generation import LONGEST_DRAFT
from paradraft.speculation.interface import NO_DRAFT, Draft, DraftInput, DraftSource

MAX_MATCH = 32
MAX_CANDIDATES = 32  # of the latest earlier occurrences of the newest token


class Lookup(DraftSource):
    name: ClassVar[str] = "lookup"

    def __init__(self) -> None:
        self._indexes: defaultdict[int, TextIndex] = defaultdict(TextIndex)

    def propose(self, sequences: Sequence[DraftInput], length: int) -> list[Draft]:
        return [
            self._indexes[one.sequence_id].draft(one.tokens, min(length, one.room))
            for one in sequences
        ]

    def release(self, sequence_id: int) -> None:
        self._indexes.pop(sequence_id, None)


class TextIndex:
    """Of one sequence, which may only grow."""

    def __init__(self) -> None:
        self._occurrences: dict[int, list[int]] = {}
        self._num_indexed = 0

    def draft(self, tokens: Sequence[int], num_tokens: int, num_tentative: int = 0) -> Draft:
        """So many of the last tokens may be others next time."""
        newest = len(tokens) - 1
        for position in range(self._num_indexed, newest - num_tentative):
            self._occurrences.setdefault(tokens[position], []).append(position)
        self._num_indexed = newest - num_tentative

        match_length = match_end = 0
        for candidate in reversed(self._occurrences.get(tokens[newest], [])[-MAX_CANDIDATES:]):
            if (
                candidate < match_length
                or tokens[candidate - match_length] != tokens[newest - match_length]
            ):
                continue  # it cannot be longer
            length, longest = 1, min(MAX_MATCH, candidate + 1)
            while length < longest and tokens[candidate - length] == tokens[newest - length]:
                length += 1
            if length > match_length:
                match_length, match_end = length, candidate
            if length == MAX_MATCH:
                break
        if not match_length:
            return NO_DRAFT

        period = tokens[match_end + 1 : match_end + 1 + num_tokens]
        # A copy that reaches the end goes on repeating itself.
        copied = ([*period] * (num_tokens // len(period) + 1))[:num_tokens] if period else []
        return Draft(copied, _CHANCES[match_length : match_length + num_tokens], Lookup.name)


def chance_after(match_length: int) -> float:
    """A first guess at how often a match of this length goes on."""
    return match_length / (match_length + 2)


_CHANCES = [chance_after(length) for length in range(MAX_MATCH + LONGEST_DRAFT)]
