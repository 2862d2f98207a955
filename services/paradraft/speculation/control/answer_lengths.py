"""How much longer an answer may go on. Reading a prompt does not pay for a short one."""

from collections import deque

NUM_REMEMBERED = 32
FIRST_GUESS = 160  # tokens to come, or as many as it has had


class AnswerLengths:
    def __init__(self) -> None:
        self._latest: deque[int] = deque(maxlen=NUM_REMEMBERED)

    def add(self, length: int) -> None:
        self._latest.append(length)

    def expect_after(self, num_generated: int) -> float:
        rests = [length - num_generated for length in self._latest if length > num_generated]
        return (sum(rests) + max(FIRST_GUESS, num_generated)) / (len(rests) + 1)
