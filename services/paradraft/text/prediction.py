"""Follows an answer through the text that its client predicted, across edits."""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial

SURE_RUN = 8  # tokens in a row, after which no other place is considered
FIRM_RUN = 4  # and after which an edit is taken to begin there
NUM_NEIGHBOURS = 8  # occurrences on each side of the last firm place
BACKWARDS = 4  # times as unlikely as the same distance onwards
HALVINGS_PER_TOKEN = 3  # a further token of a match makes up for so much distance


class IndexedText:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        # By the one token and by the three tokens before them, the newest first.
        self.places_after = defaultdict[tuple[int, ...], list[int]](list)
        for index, token in enumerate(tokens):
            self.places_after[token,].append(index + 1)
            if index >= 2:
                self.places_after[token, tokens[index - 1], tokens[index - 2]].append(index + 1)


class Bookmark:
    def __init__(self, prediction: IndexedText) -> None:
        self._text, self._tokens = prediction, prediction.tokens
        self.place = 0  # of the token that is expected next
        self.run = 1  # tokens before it that match the answer. Its start counts as one
        self._firm_place = 0
        self._latest: deque[int] = deque(maxlen=SURE_RUN)  # of the answer, the newest first

    def expects(self, token: int) -> bool:
        return self.place < len(self._tokens) and self._tokens[self.place] == token

    def advance(self, token: int) -> None:
        self._latest.appendleft(token)
        if self.run >= SURE_RUN and self.expects(token):
            self.place, self.run = self.place + 1, self.run + 1
        else:
            self.place, self.run = self._search()
        if self.run >= FIRM_RUN:
            self._firm_place = self.place

    def _search(self) -> tuple[int, int]:
        """A token that was not predicted anywhere is taken to have been inserted."""
        newest, candidates = self._latest[0], [self.place + 1] * self.expects(self._latest[0])
        for key in ((newest,), tuple(self._latest)[:3]):
            places = self._text.places_after.get(key, [])
            middle = bisect_left(places, self._firm_place)
            candidates += places[max(0, middle - NUM_NEIGHBOURS) : middle + NUM_NEIGHBOURS]
        matches = [(place, self._count_matching(place)) for place in candidates]
        return max(matches, key=self._rate, default=(self._firm_place, 0))

    def _count_matching(self, place: int) -> int:
        length, longest = 0, min(len(self._latest), place)
        while length < longest and self._tokens[place - 1 - length] == self._latest[length]:
            length += 1
        return length

    def _rate(self, match: tuple[int, int]) -> float:
        place, length = match
        distance = max(place - self._firm_place, BACKWARDS * (self._firm_place + 1 - place))
        return HALVINGS_PER_TOKEN * length - math.log2(distance)


class PredictionCount:
    """It depends on the texts alone, and not on how much the load allowed to be drafted."""

    def __init__(self, prediction: Sequence[int], num_choices: int) -> None:
        self._num_offered = num_choices * len(prediction)
        self._bookmarks = defaultdict[int, Bookmark](partial(Bookmark, IndexedText(prediction)))
        self._foreseen: set[tuple[int, int]] = set()

    @property
    def num_accepted(self) -> int:
        return len(self._foreseen)

    @property
    def num_rejected(self) -> int:
        return self._num_offered - self.num_accepted

    def count(self, choice: int, tokens: Sequence[int]) -> None:
        bookmark = self._bookmarks[choice]
        for token in tokens:
            if bookmark.expects(token):
                self._foreseen.add((choice, bookmark.place))
            bookmark.advance(token)
