"""Drafting from a party's earlier answers, after Suffix Decoding (arXiv 2411.04975).

An accepted draft shows what an earlier answer held, so no match crosses from one party to another.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import ClassVar

from paradraft.kernels.cpu.resources import map_huge_pages
from paradraft.speculation.interface import NO_DRAFT, Draft, DraftInput, DraftSource
from paradraft.speculation.recording import Ended
from paradraft.speculation.sources.lookup import MAX_MATCH, chance_after

CAPACITY = 2**19  # tokens of all parties, at 48 bytes each
KEY_LENGTHS = (8, 2)  # the longer finds an old answer whose last two tokens are common
MAX_CANDIDATES = 16
_END = -1  # of an answer. No text matches it


class PastAnswers(DraftSource):
    name: ClassVar[str] = "suffix"

    def __init__(self) -> None:
        self._index: SuffixIndex | None = None

    def propose(self, sequences: Sequence[DraftInput], length: int) -> list[Draft]:
        return [
            self._index.draft(one.brief.party, one.tokens, min(length, one.room))
            if self._index and one.brief.party
            else NO_DRAFT
            for one in sequences
        ]

    def remember(self, ended: Ended) -> None:
        if ended.party and ended.recording == "traffic":
            self._index = self._index or SuffixIndex(CAPACITY)
            self._index.add(ended.party, ended.answer)

    def release(self, sequence_id: int) -> None:
        pass


class SuffixIndex:
    """A ring of tokens, in which each place links to the last one that followed the same key."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._num_written = capacity, 1  # so a link to place 0 is none
        self._tokens, self._parties = _blank(capacity), _blank(capacity)
        self._tokens[0] = _END
        self._latest = {length: _blank(capacity) for length in KEY_LENGTHS}  # by a key's hash
        self._earlier = {length: _blank(capacity) for length in KEY_LENGTHS}

    def add(self, party: str, answer: Sequence[int]) -> None:
        for index, token in enumerate([*answer, _END]):
            slot = self._num_written % self._capacity
            self._tokens[slot], self._parties[slot] = token, hash(party)
            for length, latest in self._latest.items():
                if length <= index < len(answer):
                    bucket = self._bucket(party, answer[index - length : index])
                    self._earlier[length][slot], latest[bucket] = latest[bucket], self._num_written
            self._num_written += 1

    def draft(self, party: str, tokens: Sequence[int], num_tokens: int) -> Draft:
        """What most often followed the longest match, and among equals the latest."""
        match_length, places = self._find_longest(party, tokens)
        copied, chances = list[int](), list[float]()
        while places and len(copied) < num_tokens:
            following = [self._at(place + len(copied)) for place in places]
            token, votes = following[0], len(places)
            if following.count(token) < votes:
                [(token, votes)] = Counter(following).most_common(1)
            if token == _END:
                break
            # Each further answer that agrees counts as much as a token of the match.
            chances.append(
                chance_after(match_length + len(copied) + votes - 1) * votes / len(places)
            )
            copied.append(token)
            places = [place for place, one in zip(places, following, strict=True) if one == token]
        return Draft(copied, chances, PastAnswers.name)

    def _find_longest(self, party: str, tokens: Sequence[int]) -> tuple[int, list[int]]:
        for length in KEY_LENGTHS:
            candidates = (
                self._follow_links(party, tokens[-length:]) if len(tokens) >= length else ()
            )
            matches = {place: self._count_matching(tokens, place) for place in candidates}
            if (longest := max(matches.values(), default=0)) >= length:
                return longest, [place for place in matches if matches[place] == longest]
        return 0, []

    def _follow_links(self, party: str, key: Sequence[int]) -> Iterator[int]:
        place = self._latest[len(key)][self._bucket(party, key)]
        for _ in range(MAX_CANDIDATES):
            if place < max(1, self._num_written - self._capacity):
                return
            if self._parties[place % self._capacity] == hash(party):  # keys share buckets
                yield place
            place = self._earlier[len(key)][place % self._capacity]

    def _count_matching(self, tokens: Sequence[int], place: int) -> int:
        """Before the oldest place lies the newest, which is an end."""
        length, longest = 0, min(MAX_MATCH, len(tokens))
        while length < longest and self._at(place - 1 - length) == tokens[-1 - length]:
            length += 1
        return length

    def _at(self, place: int) -> int:
        return self._tokens[place % self._capacity]

    def _bucket(self, party: str, key: Sequence[int]) -> int:
        return hash((party, *key)) % self._capacity


def _blank(size: int) -> memoryview:
    """Zeros that take memory and time only once they are written."""
    return memoryview(map_huge_pages(8 * size)).cast("q")
