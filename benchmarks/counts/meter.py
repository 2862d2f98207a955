"""Counts what a thread asks of its device, and the time that the asking takes."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from paradraft.kernels import uploads
from support.counting import WAITING

FIELDS = ("operators", "launches", "waits", "uploads", "downloads", "state bytes")
# Besides views, these only describe or reserve memory.
WITHOUT_A_KERNEL = ("empty", "new_empty", "empty_like", "lift_fresh", "_unsafe_view", "resize_")

Counts = Counter[str]  # by FIELDS, or only the "seconds" of a timed run


class _Thread(threading.local):
    counts: Counts | None = None  # also while it is inside something that counts as one


_thread = _Thread()


@contextmanager
def metering(*, is_timed: bool) -> Iterator[Counts]:
    """Counting is slow, so a run does one or the other. The time is this thread's, on its core."""
    counts = _thread.counts = Counts()
    with ExitStack() as modes:
        if not is_timed:
            modes.enter_context(_Waits())
            modes.enter_context(_Operators())
        began = time.thread_time()
        try:
            yield counts
        finally:
            counts["seconds"] += time.thread_time() - began
            _thread.counts = None


def as_one(function: Callable[..., Any], *fields: str, is_device: bool = False) -> Any:
    """Counts a call once in each field, whatever it does. A device's time is not the host's."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        counts, _thread.counts = _thread.counts, None
        began = time.thread_time() if is_device else 0
        try:
            return function(*arguments, **options)
        finally:
            if counts is not None:
                for field in fields:
                    counts[field] += 1
                if is_device:
                    counts["seconds"] -= time.thread_time() - began
            _thread.counts = counts

    return call


@contextmanager
def counting_calls(function: Callable[..., Any], *fields: str) -> Iterator[None]:
    """In every module that has imported it."""
    name, counted = function.__name__, as_one(function, *fields)
    with ExitStack() as patches:
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is function:
                patches.enter_context(patch.object(module, name, counted))
        yield


@contextmanager
def counting_uploads() -> Iterator[None]:
    with counting_calls(uploads.upload, "uploads"), counting_calls(uploads.upload_into, "uploads"):
        yield


def is_the_same(one: Counts, other: Counts) -> bool:
    """A slice that covers its whole tensor is an operator more, but no launch."""
    is_close = abs(one["operators"] - other["operators"]) <= 2
    return is_close and all(one[field] == other[field] for field in FIELDS[1:])


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operator(*arguments, **(options or {}))
        if (counts := _thread.counts) is not None:
            is_unchanged = operator.is_view and arguments and result is arguments[0]
            is_cast = operator.overloadpacket.__name__ in ("to", "contiguous") and not is_unchanged
            is_free = operator.is_view or operator.overloadpacket.__name__ in WITHOUT_A_KERNEL
            counts["operators"] += 1
            counts["launches"] += is_cast or not is_free
        return result


class _Waits(TorchFunctionMode):
    """Only Paradraft's own, since on a CPU vLLM's tensors for the host look like the others."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        counts, caller = _thread.counts, sys._getframe(1).f_globals["__name__"]
        if counts is not None and function.__name__ in WAITING and caller.startswith("paradraft."):
            counts.update(["waits", "downloads"])
            if arguments[0].dtype == torch.bfloat16:
                counts["state bytes"] += arguments[0].nbytes
        return function(*arguments, **(options or {}))
