"""What some way of drafting has really saved, in plain steps. It backs up the estimates."""

ALLOWANCE = 0.01  # what it may lose a step, in the long run
MAX_DEBT = 25


class Account:
    """It closes when it falls into debt, and opens again when it has saved up `stake`."""

    def __init__(self, *, max_savings: float, stake: float, reserve: float = 0) -> None:
        """It may save `reserve` over the load, if that is more: a few sequences' luck varies."""
        self._max_savings = self._max_savings_at_full_load = max_savings
        self._stake = stake
        self._reserve = reserve
        self.is_open, self._balance = True, max(max_savings, reserve)
        self._load_when_open = 0

    def follow_load(self, num_sequences: int) -> None:
        """A debt from a burst says little about quieter times."""
        self._max_savings = max(self._max_savings_at_full_load, self._reserve / num_sequences)
        if not self.is_open and 2 * num_sequences <= self._load_when_open:
            self.is_open, self._balance = True, self._max_savings
        if self.is_open:
            self._load_when_open = num_sequences

    def end_step(self, gain: float, allowance: float = ALLOWANCE) -> None:
        self._balance = min(self._max_savings, max(-MAX_DEBT, self._balance + gain + allowance))
        self.is_open = self._balance >= (0 if self.is_open else self._stake)
