"""Runs a job's choices on the verifier, and keeps the number of open ones within the limit."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import turned_away
from paradraft.gateway.metrics import Metrics
from paradraft.gateway.routing.failover import Failover
from paradraft.gateway.routing.fleet import Fleet
from paradraft.text.completion import ChoiceDelta, Completion
from paradraft.text.planning import JobPlan
from paradraft.text.tokenizer import Tokenizer

Deltas = AsyncGenerator[ChoiceDelta]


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
        has_run, n = [asyncio.Event() for _ in plan.prompts], plan.job.params.n
        choices = [
            self._run_choice(plan, i, arrival, has_run[i // n]) for i in range(plan.num_choices)
        ]
        num_unfinished = plan.num_choices
        self._num_open += num_unfinished
        try:
            async with aclosing(choices[0] if len(choices) == 1 else _merge(choices)) as pieces:
                async for piece in pieces:
                    if piece.finish_reason:
                        num_unfinished -= 1
                        self._num_open -= 1
                    yield piece
        finally:
            self._num_open -= num_unfinished

    async def _run_choice(
        self, plan: JobPlan, index: int, arrival: float, has_run: asyncio.Event
    ) -> Deltas:
        prompt, choice = plan.prompt_of(index), index % plan.job.params.n
        if choice:
            await has_run.wait()  # and then it is in the prefix cache
        completion, timer = Completion(plan, index, self._tokenizer), self._metrics.timer(arrival)
        async with aclosing(self._verifiers.generate(prompt.request_for(choice))) as outputs:
            async for output in outputs:
                if not has_run.is_set():
                    prompt.logprobs += output.prompt_logprobs
                    prompt.num_cached_tokens = output.num_cached_tokens
                    if not (output.tokens or output.finish_reason):
                        continue
                    has_run.set()
                piece = completion.push(output)
                timer.observe(len(piece.tokens), piece.finish_reason)
                yield piece
                if piece.finish_reason:
                    return


async def _merge(streams: Sequence[Deltas]) -> Deltas:
    """In the order of arrival. One's error ends them all."""
    queue: asyncio.Queue[ChoiceDelta | Exception] = asyncio.Queue(len(streams))

    async def forward(stream: Deltas) -> None:
        try:
            async with aclosing(stream):
                async for piece in stream:
                    await queue.put(piece)
        except Exception as error:
            await queue.put(error)

    tasks, num_unfinished = [asyncio.create_task(forward(one)) for one in streams], len(streams)
    try:
        while num_unfinished:
            if isinstance(piece := await queue.get(), Exception):
                raise piece
            num_unfinished -= bool(piece.finish_reason)
            yield piece
    finally:
        for task in tasks:
            task.cancel()
