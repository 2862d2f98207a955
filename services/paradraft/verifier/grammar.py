"""Structured output: llguidance says which tokens may come next."""

import json
from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from paradraft.core.errors import UserError
from paradraft.models.source import ModelSource

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

NO_FORCING = '\n%llguidance {"no_forcing": true}'
MAX_ERROR_LENGTH = 600
MAX_ITEMS_IN_ROW = 40_000  # for the widest objects that the gateway admits, several at a time
MAX_SCOUT_ITEMS = 500  # of the parser, for one forced passage
MAX_FORCED_TOKENS = 256  # that are kept in hand

Matchers = tuple["LLMatcher", "LLMatcher"]  # the one that masks, and the scout


class Grammar:
    """One sequence's place in its grammar.

    llguidance follows forced text to its end, and there may be none. So only a scout does that,
    under a tight limit. Once it has given up, the model spells out forced text by itself.
    """

    def __init__(self, begin: Callable[[], Matchers], vocab_size: int) -> None:
        self._begin, self._vocab_size = begin, vocab_size
        self._tokens: list[int] = []
        self.rebuild()

    def rebuild(self) -> None:
        """With new lexers. One that has once passed a limit stays broken."""
        self._matcher, self._scout = self._begin()
        self._has_borrowed_lexers = False
        self._forced = self._scout.compute_ff_tokens()[:MAX_FORCED_TOKENS]
        tokens, self._tokens = self._tokens, []
        for token in tokens:
            self.advance(token)

    def fork(self) -> "Grammar":
        """To look ahead. The two share their lexers."""
        forked = copy(self)
        forked._matcher, forked._scout = self._matcher.deep_copy(), self._scout.deep_copy()
        forked._tokens, forked._has_borrowed_lexers = self._tokens.copy(), False
        return forked

    def lend(self) -> "Grammar":
        """To one of several choices. It gets lexers of its own only if they exhaust these."""
        lent = self.fork()
        lent._has_borrowed_lexers = True
        return lent

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)
        self._scout.consume_token(token)
        rest = self._forced[1:] if self._forced[:1] == [token] else []
        self._forced = rest or self._scout.compute_ff_tokens()[:MAX_FORCED_TOKENS]
        if self._is_let_down:
            self.rebuild()

    def forbidden_tokens(self) -> NDArray[np.bool_]:
        if self._forced:
            return np.arange(self._vocab_size) != self._forced[0]
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._is_let_down:
            self.rebuild()
            return self.forbidden_tokens()
        _check(self._matcher, "The grammar cannot be followed any further")
        return np.unpackbits(~allowed, count=self._vocab_size, bitorder="little").view(np.bool_)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting() or self._matcher.is_stopped()

    def forced_tokens(self) -> list[int]:
        return self._forced

    def count_allowed(self, tokens: Sequence[int]) -> int:
        return self._matcher.validate_tokens(list(tokens))

    @property
    def _is_let_down(self) -> bool:
        errors = (one.get_error() for one in (self._matcher, self._scout))
        return self._has_borrowed_lexers and any("lexer" in error for error in errors)


class GrammarCompiler:
    """Where llguidance is missing or cannot read the tokenizer, only grammars are refused."""

    def __init__(self, model: ModelSource, vocab_size: int) -> None:
        self._model, self._vocab_size = model, vocab_size

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """Made for the first grammar: it takes time and memory that most servers never need."""
        try:
            from llguidance import LLTokenizer

            if not (eos_tokens := sorted(self._model.eos_tokens)):
                raise ValueError("the model has no end-of-sequence token")
            return LLTokenizer(self._model.tokenizer.to_str(), self._vocab_size, eos_tokens)
        except (ImportError, UserError, ValueError) as error:
            raise UserError(f"This server has no structured output: {error}.") from error

    def compile(self, definition: str, prefix: str = "") -> Grammar:
        """May take a second, while other threads run."""
        return Grammar(partial(self._begin, definition, prefix), self._vocab_size)

    def _begin(self, definition: str, prefix: str) -> Matchers:
        tokenizer = self._tokenizer
        from llguidance import LLMatcher, LLParserLimits

        usual = LLParserLimits(verbose_errors=False, max_items_in_row=MAX_ITEMS_IN_ROW)
        tight = LLParserLimits(verbose_errors=False, step_max_items=MAX_SCOUT_ITEMS)
        make = partial(LLMatcher, tokenizer, log_level=0)
        matcher = make(_without_forcing(definition), limits=usual)
        matcher.compute_bitmask()  # the first is the slowest, and finds an empty language
        _check(matcher, "The schema or grammar cannot be used")
        scout, begun = make(definition, limits=tight), tokenizer.tokenize_str(prefix)
        if matcher.try_consume_tokens(begun) < len(begun):
            raise UserError("The message to be continued does not begin as the format demands.")
        scout.consume_tokens(begun)
        return matcher, scout


def _without_forcing(definition: str) -> str:
    parts = json.loads(definition)
    parts["grammars"][0]["lark_grammar"] += NO_FORCING
    return json.dumps(parts)


def _check(matcher: "LLMatcher", what: str) -> None:
    if matcher.is_error():
        raise UserError(f"{what}: {matcher.get_error()[:MAX_ERROR_LENGTH].strip()}")
