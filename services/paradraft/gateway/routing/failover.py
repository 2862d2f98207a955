"""Carries a request over to another verifier when its own is lost."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from paradraft.core.generation import Output, Request
from paradraft.gateway.api_errors import lasting_failure
from paradraft.gateway.routing.fleet import Fleet
from paradraft.gateway.routing.replica import VerifierLostError

log = logging.getLogger(__name__)

# A strike is a verifier lost since the request's last token. Those that shared a batch with a
# deadly request get strikes too, so the last try is taken by one suspect at a time.
MAX_STRIKES = 3
MAX_LOSSES = 10


class Failover:
    def __init__(self, fleet: Fleet, count_resumption: Callable[[], None]) -> None:
        self._fleet = fleet
        self._count_resumption = count_resumption
        self._last_try = asyncio.Lock()

    async def generate(self, request: Request) -> AsyncGenerator[Output]:
        progress, strikes = _Progress(request), 0
        for _ in range(MAX_LOSSES):
            async with AsyncExitStack() as suspicion:
                if strikes == MAX_STRIKES - 1:
                    await suspicion.enter_async_context(self._last_try)
                replica = await self._fleet.choose(request)
                if strikes:
                    self._count_resumption()
                    log.info("Resuming on %s at token %d.", replica.address, len(progress.tokens))
                try:
                    async with aclosing(replica.generate(progress.restart())) as outputs:
                        async for output in outputs:
                            if strikes and output.tokens:
                                strikes = 0
                                await suspicion.aclose()
                            yield progress.take(output)
                    return
                except VerifierLostError:
                    strikes += 1
            if strikes == MAX_STRIKES:
                break
        raise lasting_failure("kills_verifiers", "Verifiers keep failing on this request.")


class _Progress:
    """What has been passed on, and must not come again."""

    def __init__(self, request: Request) -> None:
        self.tokens: list[int] = []
        self._request = request
        self._num_scored = self._num_to_skip = 0  # of the prompt's logprobs

    def restart(self) -> Request:
        self._num_to_skip = self._num_scored
        if not self.tokens:
            return self._request
        return replace(self._request, generated=[*self.tokens], num_prompt_logprobs=None)

    def take(self, output: Output) -> Output:
        self.tokens += output.tokens
        if output.prompt_logprobs:
            news = output.prompt_logprobs[self._num_to_skip :]
            self._num_to_skip -= len(output.prompt_logprobs) - len(news)
            self._num_scored += len(news)
            return output._replace(prompt_logprobs=news)
        return output
