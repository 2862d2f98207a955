"""Drafting from what the client predicts, such as the file that it wants edited."""

from collections.abc import Sequence
from typing import ClassVar
from weakref import WeakValueDictionary

from paradraft.speculation.interface import NO_DRAFT, Draft, DraftInput, DraftSource
from paradraft.text.prediction import Bookmark, IndexedText

FIRST_DOUBT = 0.7


class Prediction(DraftSource):
    name: ClassVar[str] = "prediction"
    is_lookup: ClassVar[bool] = False

    def __init__(self) -> None:
        self._followed: dict[int, tuple[Bookmark, int]] = {}  # with the tokens that it has seen
        self._indexes = WeakValueDictionary[tuple[int, ...], IndexedText]()  # for all choices

    def propose(self, sequences: Sequence[DraftInput], length: int) -> list[Draft]:
        return [
            self._draft(one, min(length, one.room)) if one.brief.prediction else NO_DRAFT
            for one in sequences
        ]

    def release(self, sequence_id: int) -> None:
        self._followed.pop(sequence_id, None)

    def _draft(self, sequence: DraftInput, length: int) -> Draft:
        brief = sequence.brief
        bookmark, num_seen = self._followed.get(sequence.sequence_id) or (
            Bookmark(self._index(tuple(brief.prediction))),
            brief.num_prompt_tokens,
        )
        for token in sequence.tokens[num_seen:]:
            bookmark.advance(token)
        self._followed[sequence.sequence_id] = bookmark, len(sequence.tokens)
        tokens = brief.prediction[bookmark.place : bookmark.place + length]
        chances = [1 - FIRST_DOUBT / (1 + bookmark.run + i) for i in range(len(tokens))]
        return Draft(tokens, chances, self.name)

    def _index(self, tokens: tuple[int, ...]) -> IndexedText:
        return self._indexes.get(tokens) or self._indexes.setdefault(tokens, IndexedText(tokens))
