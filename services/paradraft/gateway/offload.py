"""Keeps long work off the event loop, and out of the way of short work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_FOR_LARGE = ThreadPoolExecutor(2, "large")


async def offload(work: Callable[[], Result], *, is_large: bool) -> Result:
    return await asyncio.get_running_loop().run_in_executor(_FOR_LARGE if is_large else None, work)
