"""Background work that must go on for as long as the gateway does."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

log = logging.getLogger(__name__)

RESTART_SECONDS = 1.0


async def persist(name: str, work: Callable[[], Awaitable[None]]) -> None:
    """Starts it again after any error. A task would otherwise end without a word."""
    while True:
        try:
            return await work()
        except Exception:
            log.exception("%s failed, and starts again.", name)
            await asyncio.sleep(RESTART_SECONDS)
