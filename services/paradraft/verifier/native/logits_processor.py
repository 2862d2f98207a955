"""What a request's rules demand of its next token."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy

import numpy as np

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.verifier.grammar import Grammar
from paradraft.verifier.native.steering import NO_EDIT, Edit, Steering


class LogitsProcessor:
    """It hears of committed tokens only, so a draft cannot change what it does."""

    def __init__(
        self, request: Request, stop_tokens: Collection[int], grammar: Grammar | None
    ) -> None:
        self.grammar = grammar
        self._rules = request.rules
        self._stop_tokens = stop_tokens
        self._seen = set(request.prompt)
        self._counts = Counter[int]()
        self._num_generated = 0
        for token in request.generated:
            self.advance(token)

    def advance(self, token: int) -> None:
        self._seen.add(token)
        self._counts[token] += 1
        self._num_generated += 1
        if self.grammar:
            self.grammar.advance(token)

    def steering(self) -> Steering:
        """Raises UserError when a grammar has become too costly to follow."""
        rules, repetition, penalty, ban = self._rules, NO_EDIT, NO_EDIT, NO_EDIT
        bias = Edit(list(rules.logit_bias), list(rules.logit_bias.values()))
        if rules.repetition_penalty != 1:
            repetition = Edit(list(self._seen), rules.repetition_penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            counts = np.fromiter(self._counts.values(), np.float32)
            amounts = rules.frequency_penalty * counts + rules.presence_penalty
            penalty = Edit(list(self._counts), amounts)
        if self._num_generated < rules.min_tokens:
            ban = Edit(list(self._stop_tokens), -np.inf)
        forbidden = self.grammar.forbidden_tokens() if self.grammar else None
        return Steering(bias, repetition, penalty, ban, forbidden)

    def foresee(self, draft: Sequence[int]) -> list[Steering]:
        """Now, and after each of the draft's tokens, as far as the grammar can be followed."""
        ahead, steerings = self._fork(), []
        with suppress(UserError):  # it is raised again if the text really goes that way
            steerings.append(ahead.steering())
            for token in draft:
                ahead.advance(token)
                steerings.append(ahead.steering())
        return steerings

    def _fork(self) -> "LogitsProcessor":
        forked = copy(self)
        forked._seen, forked._counts = self._seen.copy(), self._counts.copy()
        forked.grammar = self.grammar.fork() if self.grammar else None
        return forked
