"""Compiles requests' grammars beside the engine, and only once for the choices of a prompt."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache

from paradraft.core.generation import Request
from paradraft.verifier.grammar import Grammar, GrammarCompiler

LARGE_GRAMMAR_LENGTH = 2**15
COMPILE_STACK_BYTES = 2**29  # llguidance recurses along a chain of references, with no limit
NUM_GROUPS = 16  # that are remembered, since a first choice may end before the others come


class CompileThreads:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._for_small, self._for_large = _start_thread(), _start_thread()
        self._submit_once = lru_cache(NUM_GROUPS)(lambda _group, *texts: self._submit(*texts))

    async def compile(self, request: Request) -> Grammar:
        texts = request.rules.grammar, request.rules.grammar_prefix
        if not request.choice_group:
            return await asyncio.wrap_future(self._submit(*texts))
        shared = asyncio.wrap_future(self._submit_once(request.choice_group, *texts))
        return (await asyncio.shield(shared)).lend()

    def _submit(self, *texts: str) -> Future[Grammar]:
        thread = self._for_large if sum(map(len, texts)) > LARGE_GRAMMAR_LENGTH else self._for_small
        return thread.submit(self._compiler.compile, *texts)


@contextmanager
def deep_stacks() -> Iterator[None]:
    """For threads that start meanwhile, and may compile."""
    usual = threading.stack_size(COMPILE_STACK_BYTES)
    try:
        yield
    finally:
        threading.stack_size(usual)


def _start_thread() -> ThreadPoolExecutor:
    executor = ThreadPoolExecutor(1, "grammar")
    with deep_stacks():
        executor.submit(int).result()
    return executor
