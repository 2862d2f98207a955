"""How many rows keep a step short. A large model on a CPU would spend minutes on a full one."""

STEP_SECONDS = 4.0  # other users wait so long for a token, and a much longer step is a stall
MIN_ROWS = 16  # enough to pay for reading the weights
SLOW_PRODUCTS_PER_SECOND = 2e10  # for the first step


class Pace:
    def __init__(self, num_weights: int) -> None:
        self.num_rows = max(MIN_ROWS, int(STEP_SECONDS * SLOW_PRODUCTS_PER_SECOND / num_weights))

    def observe(self, num_rows: int, seconds: float) -> None:
        """Few rows cost more each, so a short step can only show that more would fit."""
        fitting = int(num_rows * STEP_SECONDS / max(seconds, 1e-6))
        self.num_rows = max(fitting, MIN_ROWS if seconds > STEP_SECONDS else self.num_rows)
