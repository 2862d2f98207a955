"""Runs an engine on a thread of its own, and hands its tokens to asyncio streams."""

import asyncio
import itertools
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue

from paradraft.core.durations import Durations
from paradraft.core.errors import OverloadedError
from paradraft.core.generation import MAX_OPEN_SEQUENCES, Output, Request
from paradraft.verifier.compiling import CompileThreads, deep_stacks
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.interface import Engine

Outlet = Callable[[Output], bool]  # on the engine's thread. False if it cannot take that


class EngineThread:
    def __init__(
        self, engine: Engine, compiler: GrammarCompiler, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.engine = engine
        self.step_times = Durations()
        self._step_began: float | None = None
        self._grammars = CompileThreads(compiler)
        self.ended: Future[None] = Future()  # holds the error, if the engine broke
        self._loop = loop
        self._ids = itertools.count()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # two a request
        self._streams: dict[int, asyncio.Queue[Output]] = {}  # each bounded by its max_tokens
        self._outlets: dict[int, Outlet] = {}
        self._num_of_users = 0  # open requests, without a trainer's
        self._traffic_changed = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        with deep_stacks():  # a grammar whose lexer has broken is compiled again there
            self._thread.start()

    @property
    def num_open(self) -> int:
        return len(self._streams)

    @property
    def is_busy(self) -> bool:
        return self._num_of_users > 0

    @property
    def seconds_in_step(self) -> float:
        return time.monotonic() - began if (began := self._step_began) else 0

    def run_between_steps(self, change: Callable[[], None]) -> None:
        done = threading.Event()
        self._commands.put(change)
        self._commands.put(done.set)
        done.wait()

    async def generate(
        self, request: Request, outlet: Outlet | None = None
    ) -> AsyncGenerator[Output]:
        """Closing the stream cancels the request. It has only what the `outlet` did not take."""
        self.engine.validate(request)
        if self.num_open >= MAX_OPEN_SEQUENCES:
            raise OverloadedError(f"The verifier already has {MAX_OPEN_SEQUENCES} requests.")
        sequence_id = next(self._ids)
        stream = self._streams[sequence_id] = asyncio.Queue()
        if outlet:
            self._outlets[sequence_id] = outlet
        self._count_users(request, 1)
        try:
            grammar = await self._grammars.compile(request) if request.rules.grammar else None
            self._commands.put(partial(self.engine.add, sequence_id, request, grammar))
            while True:
                output = await stream.get()
                if output.tokens or not output.error:
                    yield output
                if output.error:
                    raise output.error
                if output.finish_reason:
                    return
        finally:
            del self._streams[sequence_id]
            self._outlets.pop(sequence_id, None)
            self._count_users(request, -1)
            self._commands.put(partial(self.engine.remove, sequence_id))

    async def watch_traffic(self) -> AsyncGenerator[bool]:
        """`is_busy`, now and after each change."""
        while True:
            changed = self._traffic_changed
            yield self.is_busy
            await changed.wait()

    def stop(self) -> None:
        self._commands.put(None)
        if threading.current_thread() is not self._thread:  # a finalizer may run on any
            self._thread.join()

    def _count_users(self, request: Request, change: int) -> None:
        was_busy = self.is_busy
        self._num_of_users += 0 if request.recording == "general" else change
        if self.is_busy != was_busy:
            self._traffic_changed.set()
            self._traffic_changed = asyncio.Event()

    def _run(self) -> None:
        try:
            while self._obey_commands():
                self._step_began = time.monotonic()
                self.engine.step(self._emit)
                self.step_times.add(self.seconds_in_step)
                self._step_began = None
        except BaseException as error:  # a panic in Rust is not an Exception
            self.ended.set_exception(error)

    def _obey_commands(self) -> bool:
        """Blocks while there is nothing to do. False when told to stop."""
        while not (self._commands.empty() and self.engine.num_unfinished):
            command = self._commands.get()
            if command is None:
                return False
            command()
        return True

    def _emit(self, outputs: list[Output]) -> None:
        if rest := [output for output in outputs if not self._let_out(output)]:
            self._loop.call_soon_threadsafe(self._deliver, rest)

    def _let_out(self, output: Output) -> bool:
        outlet = self._outlets.get(output.sequence_id)
        if outlet and not (output.finish_reason or output.error) and outlet(output):
            return True
        self._outlets.pop(output.sequence_id, None)  # or later outputs could pass this one
        return False

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if stream := self._streams.get(output.sequence_id):
                stream.put_nowait(output)
