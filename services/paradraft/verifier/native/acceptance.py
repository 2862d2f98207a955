"""Which tokens a verified draft yields."""

import random
from collections.abc import Iterator, Sequence

from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.backend import Backend
from paradraft.speculation.interface import Distribution
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.native.steering import steer


def accept(
    chunk: Chunk, logits: Tensor, drawn: Sequence[int | None], backend: Backend
) -> Iterator[int]:
    """The verifier's own draws, for as long as the draft foresaw them, and the one after.

    `drawn[i]` was drawn after `draft[:i]`, with the noise of its position. While the draft agrees,
    that is the very draw that plain decoding would have made, so no draft can change the text.
    Commit each token before taking the next: a draw that is None awaits the rules' next state.
    """
    sequence, _, end, draft = chunk
    for row, token in enumerate(drawn):
        if token is None or row < len(draft.distributions):
            scores, draw = logits[row : row + 1], sequence.request.sampling.draw_at(end + row)
            if sequence.processor:
                scores = steer(scores, {0: sequence.processor.steering()})
            if row < len(draft.distributions):
                offer = draft.tokens[row], draft.distributions[row]
                token = draw_by_rejection(*offer, scores[0], draw, backend)
            else:
                token = int(backend.sample(scores, [draw]))
        yield token
        if row == len(draft.tokens) or token != draft.tokens[row]:
            return


def draw_by_rejection(
    token: int, distribution: Distribution, logits: Tensor, draw: Draw, backend: Backend
) -> int:
    """Classical rejection sampling. It is fair if the drafter drew `token` from `distribution`."""
    support, draft_probs = distribution
    (target_probs,) = backend.probabilities(logits[None], [draw])
    if random.random() * draft_probs[support.index(token)] < target_probs[token]:
        return token
    target_probs[support] -= target_probs.new_tensor(draft_probs)
    if (residual := target_probs.clamp(min=0)).any():
        return int(backend.sample(residual.log()[None], [Draw(draw.noise_key, 1)]))
    return int(backend.sample(logits[None], [draw]))  # the two differ only by rounding
