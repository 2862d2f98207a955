"""Drafting a tool call's markup, name and keys, which are known before the model has made one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from paradraft.core.generation import Outline
from paradraft.speculation.interface import NO_DRAFT, Draft, DraftInput, DraftSource

FIRST_DOUBT = 0.4
STARTS = (0, 1)  # of a phrase. Its first token may have merged with the text before it


class CallMarkup(DraftSource):
    name: ClassVar[str] = "markup"
    is_lookup: ClassVar[bool] = False

    def __init__(self) -> None:
        self._followers: dict[int, _Follower] = {}

    def propose(self, sequences: Sequence[DraftInput], length: int) -> list[Draft]:
        return [
            self._draft(one, min(length, one.room)) if one.brief.call_outlines else NO_DRAFT
            for one in sequences
        ]

    def release(self, sequence_id: int) -> None:
        self._followers.pop(sequence_id, None)

    def _draft(self, sequence: DraftInput, length: int) -> Draft:
        if not (follower := self._followers.get(sequence.sequence_id)):
            follower = _Follower(sequence.brief.call_outlines, sequence.brief.num_prompt_tokens)
            self._followers[sequence.sequence_id] = follower
        for token in sequence.tokens[follower.position :]:
            follower.advance(token)
        return follower.draft(length)


class _Match(NamedTuple):
    phrase: Sequence[int]
    place: int  # of the token that is expected next
    length: int = 1
    rest: Outline | None = None  # of the outline, if this is its opening

    def token_at(self, offset: int) -> int | None:
        return self.phrase[self.place + offset] if self.place + offset < len(self.phrase) else None


class _Follower:
    def __init__(self, outlines: Sequence[Outline], position: int) -> None:
        self.position = position
        self._openings = defaultdict[int, list[_Match]](list)
        for opening, *rest in filter(None, outlines):
            for start in STARTS[: len(opening)]:
                self._openings[opening[start]].append(_Match(opening, start + 1, rest=rest))
        self._due: list[Sequence[int]] = []  # phrases of the call that is being written
        self._matches: list[_Match] = []  # the longest first

    def advance(self, token: int) -> None:
        self.position += 1
        going_on = [
            one._replace(place=one.place + 1, length=one.length + 1)
            for one in self._matches
            if one.token_at(0) == token
        ]
        longest = [one for one in going_on if one.length == going_on[0].length]
        if len(longest) == 1 and longest[0].rest is not None:  # the tool is now known
            self._due = list(longest[0].rest)
        for one in going_on:
            if one.token_at(0) is None and one.phrase in self._due:
                self._due.remove(one.phrase)
        begun = [
            _Match(phrase, start + 1)
            for phrase in self._due
            for start in STARTS[: len(phrase)]
            if phrase[start] == token
        ]
        matches = [*going_on, *begun, *self._openings.get(token, ())]
        self._matches = [one for one in matches if one.token_at(0) is not None]

    def draft(self, length: int) -> Draft:
        """Among tools, what most have in common. Within a call, the next phrase in its order."""
        if not self._matches:
            return NO_DRAFT
        run, tokens, chances = self._matches[0].length, list[int](), list[float]()
        matches = [one for one in self._matches if one.length == run]
        for offset in range(length):
            votes = Counter(one.token_at(offset) for one in matches)
            is_choice = matches[0].rest is not None
            token = votes.most_common(1)[0][0] if is_choice else next(iter(votes))
            if token is None:
                break
            tokens.append(token)
            share = votes[token] / len(matches)
            chances.append((share if is_choice else (1 + share) / 2) * _chance(run + offset))
            matches = [one for one in matches if one.token_at(offset) == token]
        return Draft(tokens, chances, CallMarkup.name)


def _chance(run: int) -> float:
    return 1 - FIRST_DOUBT / (1 + run)
