"""Which tokens a verified draft yields."""

from collections.abc import Sequence


def accept(draft: Sequence[int], drawn: Sequence[int]) -> Sequence[int]:
    """The verifier's own draws, for as long as the draft foresaw them, and the one after.

    `drawn[i]` was drawn after `draft[:i]`, with the noise of its position. While the draft agrees,
    that is the very draw that plain decoding would have made, so no draft can change the text.
    """
    num_accepted = 0
    while num_accepted < len(draft) and draft[num_accepted] == drawn[num_accepted]:
        num_accepted += 1
    return drawn[: num_accepted + 1]
