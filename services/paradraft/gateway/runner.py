"""Runs a job's choices on the verifier, and keeps the number of open ones within the limit."""

from contextlib import aclosing

from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import turned_away
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.routing.failover import Failover
from paradraft.gateway.routing.fleet import Fleet
from paradraft.text.planning import JobPlan
from paradraft.text.running import Deltas, run_plan
from paradraft.text.tokenizer import Tokenizer


class Runner:
    def __init__(self, fleet: Fleet, tokenizer: Tokenizer, metrics: Metrics, max_open: int) -> None:
        self.is_draining = False
        self._verifiers = Failover(fleet, metrics.resumptions.inc)
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._num_open, self._max_open = 0, max_open

    def check_not_draining(self) -> None:
        if self.is_draining:
            raise turned_away("draining", "The server is shutting down.")

    def check_room(self, num_choices: int) -> None:
        if num_choices > self._max_open:
            raise UserError(f"This server runs at most {self._max_open} choices at once.")
        if self._num_open + num_choices > self._max_open:
            message = f"The queue is full: it has {self._num_open} of {self._max_open} choices."
            raise turned_away("overloaded", message)

    async def run(self, plan: JobPlan, arrival: float) -> Deltas:
        """Closing it cancels the verifier's work."""
        self.check_room(plan.num_choices)
        timers = [self._metrics.timer(arrival) for _ in range(plan.num_choices)]
        num_unfinished = plan.num_choices
        self._num_open += num_unfinished
        try:
            async with aclosing(
                run_plan(plan, self._tokenizer, self._verifiers.generate)
            ) as pieces:
                async for piece in pieces:
                    timers[piece.choice].observe(len(piece.tokens), piece.finish_reason)
                    if piece.finish_reason:
                        num_unfinished -= 1
                        self._num_open -= 1
                    yield piece
        finally:
            self._num_open -= num_unfinished
