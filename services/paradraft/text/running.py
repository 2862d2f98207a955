"""Runs a plan's choices on whatever generates tokens: replicas, or an engine in this process."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing

from paradraft.core.generation import Output, Request
from paradraft.text.completion import ChoiceDelta, Completion
from paradraft.text.planning import JobPlan
from paradraft.text.reasoning import Budget
from paradraft.text.tokenizer import Tokenizer

Deltas = AsyncGenerator[ChoiceDelta]
Generate = Callable[[Request], AsyncGenerator[Output]]


def run_plan(plan: JobPlan, tokenizer: Tokenizer, generate: Generate) -> Deltas:
    """Closing it cancels the work."""

    async def run_choice(index: int) -> Deltas:
        number, choice = divmod(index, plan.job.params.n)
        prompt, has_run = plan.prompts[number], have_run[number]
        if choice:
            await has_run.wait()  # and then it is in the prefix cache
        completion, request = Completion(plan, index, tokenizer), prompt.request_for(choice)
        async with aclosing(within_budget(request, completion)) as outputs:
            async for output in outputs:
                if not has_run.is_set():
                    prompt.logprobs += output.prompt_logprobs
                    prompt.num_cached_tokens = output.num_cached_tokens
                    if not (output.tokens or output.finish_reason):
                        continue
                    has_run.set()
                yield (piece := completion.push(output))
                if piece.finish_reason:
                    return

    def within_budget(request: Request, completion: Completion) -> AsyncGenerator[Output]:
        if not plan.budget:
            return generate(request)
        return _end_reasoning_in_time(request, completion, plan.budget, generate)

    have_run = [asyncio.Event() for _ in plan.prompts]
    choices = list(map(run_choice, range(plan.num_choices)))
    return choices[0] if len(choices) == 1 else _merge(choices)


async def _end_reasoning_in_time(
    request: Request, completion: Completion, budget: Budget, generate: Generate
) -> AsyncGenerator[Output]:
    async with aclosing(generate(request)) as outputs:
        async for output in outputs:
            yield output
            if completion.has_spent_budget:
                break
    yield budget.end_reasoning(request)
    async with aclosing(generate(budget.go_on(request, completion.tokens))) as outputs:
        async for output in outputs:
            yield output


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
