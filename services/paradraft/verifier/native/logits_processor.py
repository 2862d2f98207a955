"""What a request's rules demand of its next token."""

from collections.abc import Collection, Sequence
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
        # These two are replaced and never changed, so that a copy may share them.
        self._seen = np.unique(np.array(request.prompt, np.int64))
        self._counts = np.zeros(len(self._seen), np.float32)  # in the answer, of each of those
        self._num_generated = 0
        self._looks_ahead = True
        for token in request.generated:
            self.advance(token)

    def advance(self, token: int) -> None:
        if token not in self._seen:
            self._seen = np.append(self._seen, token)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts = self._counts + (self._seen == token)
        self._num_generated += 1
        if self.grammar:
            self.grammar.advance(token)

    def steering(self) -> Steering:
        """Raises UserError when a grammar has become too costly to follow."""
        rules, repetition, penalty, ban = self._rules, NO_EDIT, NO_EDIT, NO_EDIT
        bias = Edit(list(rules.logit_bias), list(rules.logit_bias.values()))
        if rules.repetition_penalty != 1:
            repetition = Edit(self._seen, rules.repetition_penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            (used,) = self._counts.nonzero()
            amounts = rules.frequency_penalty * self._counts[used] + rules.presence_penalty
            penalty = Edit(self._seen[used], amounts)
        if self._num_generated < rules.min_tokens:
            ban = Edit(list(self._stop_tokens), -np.inf)
        forbidden = self.grammar.forbidden_tokens() if self.grammar else None
        return Steering(bias, repetition, penalty, ban, forbidden)

    def foresee(self, draft: Sequence[int]) -> list[Steering]:
        """Now, and after each of the draft's tokens, as far as the grammar can be followed."""
        ahead, steerings = copy(self), []
        ahead.grammar = self.grammar.fork() if self.grammar else None
        try:
            steerings.append(ahead.steering())
            for token in draft if self._looks_ahead else ():
                ahead.advance(token)
                steerings.append(ahead.steering())
        except UserError:  # it is raised again if the text really goes that way
            if steerings and self.grammar:  # a mere draft may have broken the shared lexer
                self.grammar.rebuild()
                self._looks_ahead = False
        return steerings
