"""A model, not a measurement, of a step on an A100 80GB with Qwen3-8B and a five-layer DFlash.

vLLM's own drafter is queued behind the step, so the GPU never waits for the host. Ours must know
what was accepted, so the GPU waits for all of our host time, and for vLLM to prepare the next pass.
The workers share one card. Two cards add NCCL's thread at each end, and a broadcast between ranks.
"""

from paradraft.bench.random_models import NUM_DRAFTS

BYTES_PER_SECOND, OPERATIONS_PER_SECOND = 1.6e12, 200e12  # about 80% and 65% of the data sheet's
LAUNCH_SECONDS = 10e-6  # for the driver, Triton's launcher, pinning and events, which no CPU runs
HOP_SECONDS = 200e-6  # to wake two processes, and to hand the card from one to the other and back
CONTEXT = 1024
LAYER_WEIGHTS, HEAD_WEIGHTS, FUSING_WEIGHTS = 193e6, 622e6, 84e6
KV_BYTES = 4096  # of a token in a layer


def time_on_gpu(batch: int, width: int) -> float:
    """The pass that verifies `width` drafts a sequence, and the round."""
    verifier = _time_pass(36, HEAD_WEIGHTS, batch, 1 + width)
    return verifier + _time_pass(5, HEAD_WEIGHTS + FUSING_WEIGHTS, batch, 1 + NUM_DRAFTS)


def time_idle(host_seconds: float, num_launches: int) -> float:
    return host_seconds + num_launches * LAUNCH_SECONDS + HOP_SECONDS


def _time_pass(num_layers: int, other_weights: float, batch: int, num_rows: int) -> float:
    weights = num_layers * LAYER_WEIGHTS + other_weights
    products = max(
        2 * weights / BYTES_PER_SECOND, 2 * weights * batch * num_rows / OPERATIONS_PER_SECOND
    )
    return products + batch * CONTEXT * num_layers * KV_BYTES / BYTES_PER_SECOND
