"""Which tokens a verified draft yields."""

import random
from collections.abc import Sequence

from torch import Tensor

from paradraft.nn.backend import Backend
from paradraft.sampling import Draw
from paradraft.speculation.interface import Draft


def accept(draft: Sequence[int], drawn: Sequence[int]) -> Sequence[int]:
    """The verifier's own draws, for as long as the draft foresaw them, and the one after.

    `drawn[i]` was drawn after `draft[:i]`, with the noise of its position. While the draft agrees,
    that is the very draw that plain decoding would have made, so no draft can change the text.
    """
    num_accepted = 0
    while num_accepted < len(draft) and draft[num_accepted] == drawn[num_accepted]:
        num_accepted += 1
    return drawn[: num_accepted + 1]


def redraw_by_rejection(
    draft: Draft, logits: Tensor, draws: Sequence[Draw], drawn: Sequence[int], backend: Backend
) -> list[int]:
    """Classical rejection sampling: `drawn`, with other draws in the places of a sampled draft.

    They have the same distribution, if the drafter drew from the probabilities that it sent.
    """
    redrawn = list(drawn)
    for at, (token, (support, draft_probs)) in enumerate(
        zip(draft.tokens, draft.distributions, strict=True)
    ):
        (target_probs,) = backend.probabilities(logits[at : at + 1], draws[at : at + 1])
        if random.random() * draft_probs[support.index(token)] < target_probs[token]:
            redrawn[at] = token
            continue
        target_probs[support] -= target_probs.new_tensor(draft_probs)
        if (residual := target_probs.clamp(min=0)).any():  # or the two differ only by rounding
            (redrawn[at],) = backend.sample(residual.log()[None], [Draw(draws[at].noise_key, 1)])
        break
    return redrawn
