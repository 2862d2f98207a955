"""What every drafter refuses in a call."""

from collections.abc import Sequence

from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_DRAFT_TOKENS
from paradraft.speculation.interface import Context, DraftRequest


def check_lengths(requests: Sequence[DraftRequest]) -> None:
    if any(request.num_tokens > MAX_DRAFT_TOKENS for request in requests):
        raise UserError(f"A draft has at most {MAX_DRAFT_TOKENS} tokens.")


def list_sequences(contexts: Sequence[Context]) -> set[int]:
    ids = {context.sequence_id for context in contexts}
    if len(ids) < len(contexts):
        raise UserError("A sequence appears twice in one call.")
    return ids
