"""Applies a request's rules to the logits of its next token."""

from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from paradraft.core.generation import Request
from paradraft.verifier.grammar import Grammar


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

    def apply(self, logits: Tensor) -> Tensor:
        """For one row. Raises UserError when a grammar has become too costly to follow."""
        rules, scores = self._rules, logits.to(torch.float32, copy=True)

        def at(tokens: Iterable[int]) -> Tensor:
            return torch.tensor(list(tokens), dtype=torch.long, device=scores.device)

        if rules.logit_bias:
            scores[at(rules.logit_bias)] += scores.new_tensor(list(rules.logit_bias.values()))
        if (penalty := rules.repetition_penalty) != 1:
            seen = at(self._seen)
            values = scores[seen]
            scores[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if rules.frequency_penalty or rules.presence_penalty:
            counts = scores.new_tensor(list(self._counts.values()))
            scores[at(self._counts)] -= rules.frequency_penalty * counts + rules.presence_penalty
        if self._num_generated < rules.min_tokens:
            scores[at(self._stop_tokens)] = -torch.inf
        if self.grammar:
            forbidden = torch.from_numpy(self.grammar.forbidden_tokens())
            scores.masked_fill_(forbidden.to(scores.device), -torch.inf)
        return scores
