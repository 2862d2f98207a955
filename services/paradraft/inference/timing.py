"""What a step takes on this machine."""

import time

from paradraft.core.sampling import GREEDY
from paradraft.inference.model import LanguageModel


def time_step(model: LanguageModel, num_rows: int) -> float:
    """Writes to the first blocks of the KV cache."""
    tokens = [row % model.config.vocab_size for row in range(num_rows)]
    began = time.perf_counter()
    with model.backend.working():
        states, _ = model.read_alone(tokens)
        model.draw(states, [GREEDY] * num_rows).tolist()
    return time.perf_counter() - began
