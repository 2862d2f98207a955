"""What some way of drafting has really saved, in plain steps. It backs up the estimates."""

ALLOWANCE = 0.01  # what it may lose a step, in the long run
MAX_DEBT = 25


class Account:
    """It closes when it falls into debt, and opens again when it has saved up `stake`."""

    def __init__(self, *, max_savings: float, stake: float) -> None:
        self._max_savings = max_savings
        self._stake = stake
        self.refill()

    def refill(self) -> None:
        self.is_open, self._balance = True, self._max_savings

    def end_step(self, gain: float) -> None:
        self._balance = min(self._max_savings, max(-MAX_DEBT, self._balance + gain + ALLOWANCE))
        self.is_open = self._balance >= (0 if self.is_open else self._stake)
