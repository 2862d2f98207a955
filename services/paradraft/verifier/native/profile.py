"""First figures for what a step costs on this machine. Serving refines them."""

import math
import time

from paradraft.inference.model import LanguageModel
from paradraft.inference.timing import time_step
from paradraft.kernels.backend import BLOCK_SIZE
from paradraft.models.sizes import count_products_per_key
from paradraft.speculation.control.costs import Load, StepCosts

SIZES = (*range(1, 11), 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
SATURATED = 4  # times a one-row step. From there on, the cost is taken to rise in a line
MAX_PASSES, ENOUGH_SECONDS = 5, 0.3
DISTURBED = 1.2  # times what a step takes now


def was_disturbed(costs: StepCosts, model: LanguageModel) -> bool:
    """A drafter that loads on the same cores slows small steps most, so draft rows look cheap."""
    return costs.predict(Load(1, 1, 0)) > DISTURBED * min(time_step(model, 1) for _ in range(2))


def profile_steps(model: LanguageModel) -> StepCosts:
    """Writes to the KV cache, which must not hold a sequence yet."""
    num_blocks = min(model.capacity.blocks, model.capacity.window_blocks or math.inf)
    sizes = [size for size in SIZES if size <= num_blocks * BLOCK_SIZE]
    fastest: dict[int, float] = {}
    began = time.perf_counter()
    for num_passes in range(MAX_PASSES):
        if num_passes and time.perf_counter() - began > ENOUGH_SECONDS:
            break
        for size in sizes:
            fastest[size] = min(fastest.get(size, math.inf), time_step(model, size))
            if size >= 8 and fastest[size] > SATURATED * fastest[1]:
                break
    # More rows never take less, so where they seem to, the smaller step was disturbed.
    measured = {size: min(fastest[n] for n in fastest if n >= size) for size in fastest}

    last = max(measured)
    half = max(size for size in measured if size <= last / 2)
    per_row = (measured[last] - measured[half]) / (last - half)
    by_rows = {size: measured.get(size, measured[last] + per_row * (size - last)) for size in SIZES}

    # Contexts long enough to time would take seconds to fill, so attention starts as a proportion.
    config, num_weights = model.config, model.num_weights
    bytes_per_key = model.backend.unit_bytes(config).blocks / BLOCK_SIZE
    return StepCosts(
        by_rows,
        per_key=measured[1] * bytes_per_key / (2 * num_weights),
        per_row_and_key=per_row * count_products_per_key(config) / num_weights,
    )
