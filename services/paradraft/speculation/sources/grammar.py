"""What a grammar knows about a draft before it is verified."""

from paradraft.speculation.interface import Constraint, Draft


def cut_to_grammar(draft: Draft, grammar: Constraint | None) -> Draft:
    """This looks at the tokens, so it would bias a draft that is rejection sampled."""
    return draft.cut(grammar.count_allowed(draft.tokens)) if grammar and draft.tokens else draft


def with_forced_tokens(draft: Draft, grammar: Constraint | None, max_length: int) -> Draft:
    """The draft if it goes on beyond them, and otherwise they alone. They are certain."""
    if not grammar or not (forced := grammar.forced_tokens()[:max_length]):
        return draft
    certain = [1.0] * len(forced)
    if len(draft.tokens) > len(forced) and list(draft.tokens[: len(forced)]) == forced:
        return draft._replace(confidences=[*certain, *draft.confidences[len(forced) :]])
    return Draft(forced, certain, "grammar")
