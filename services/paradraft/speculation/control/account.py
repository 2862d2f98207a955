"""What some way of drafting has really saved, in plain steps. It backs up the estimates."""

ALLOWANCE = 0.01  # what it may lose a step, in the long run
MAX_DEBT = 25
FIRST_PAUSE, PAUSE_GROWTH = 4, 4  # steps; and each time that it closes again without a recovery
LONGEST_PAUSE = 2**16


class Account:
    """It closes when it falls into debt, and opens again when it has saved up `stake`.

    A first debt may come from one stall, so if it `forgives`, only repeated ones are sat out.
    """

    def __init__(
        self, *, max_savings: float, stake: float, reserve: float = 0, forgives: bool = False
    ) -> None:
        """It may save `reserve` over the load, if that is more: a few sequences' luck varies."""
        self._max_savings_at_full_load, self._stake, self._reserve = max_savings, stake, reserve
        self._max_savings = self._balance = max(max_savings, reserve)
        self.is_open, self._forgives = True, forgives
        self.allowance, self._load_when_open = ALLOWANCE, 0
        self._next_pause = self._pause_left = FIRST_PAUSE
        self._earned = 0.0  # since it last opened

    def follow_load(self, num_sequences: int) -> None:
        """A debt from a burst says little about quieter times."""
        self._max_savings = max(self._max_savings_at_full_load, self._reserve / num_sequences)
        if not self.is_open and 2 * num_sequences <= self._load_when_open:
            self.is_open, self._balance = True, self._max_savings
        if self.is_open:
            self._load_when_open = num_sequences

    def opens_within(self, num_steps: int) -> bool:
        is_repaid = self._balance + num_steps * self.allowance >= self._stake
        return self.is_open or is_repaid or (self._forgives and self._pause_left <= num_steps)

    def end_step(self, gain: float) -> None:
        balance = max(-MAX_DEBT, self._balance + gain + self.allowance)
        if not self.is_open:
            self._pause_left -= self._forgives
            balance = balance if self._pause_left else max(balance, self._stake)
        elif balance < 0:
            self._pause_left = self._next_pause
            self._next_pause = min(self._next_pause * PAUSE_GROWTH, LONGEST_PAUSE)
        self._earned = self._earned + gain if self.is_open else 0
        if self._earned > 2 * MAX_DEBT:
            self._next_pause = FIRST_PAUSE
        self._balance = min(self._max_savings, balance)
        self.is_open = self._balance >= (0 if self.is_open else self._stake)
