"""A model in this process. Its jobs take the server's path, without HTTP or gRPC."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from paradraft.core.deployment import WITHOUT_NETWORK
from paradraft.core.errors import UserError
from paradraft.core.generation import MAX_OPEN_SEQUENCES, MAX_OPTIONAL_PROPERTIES, Output, Request
from paradraft.core.settings.engine import EngineConfig, Hardware, OfflineSettings
from paradraft.models import open_model
from paradraft.runtime.default_drafter import choose_drafter
from paradraft.runtime.engine import build_engine
from paradraft.text.completion import ChoiceDelta
from paradraft.text.job import Job
from paradraft.text.planning import JobPlan, Limits, plan_job
from paradraft.text.running import run_plan
from paradraft.text.served_model import ServedModel
from paradraft.verifier.engine_thread import EngineThread
from paradraft.verifier.grammar import GrammarCompiler

MAX_OPEN_CHOICES = 256  # of one run: enough to fill a batch
POLL_SECONDS = 0.1
CLOSE_SECONDS = 5

Key = TypeVar("Key")
News = ChoiceDelta | UserError | None  # the last two end a plan


class OfflineModel:
    """The engine has a thread of its own, so Ctrl-C never lands in the middle of a step."""

    def __init__(self, settings: OfflineSettings) -> None:
        source = choose_drafter(settings)
        settings.check_source(source, is_remote=False)
        if source in WITHOUT_NETWORK:
            settings.refuse_on_vllm(Hardware)
        config = settings.narrow(
            EngineConfig,
            drafter=None if source in WITHOUT_NETWORK else source,
            lookup=settings.lookup and source != "none",
        )
        model = open_model(settings.model, settings.lora)
        self.served = ServedModel(model, settings, has_one_party=True)
        with ExitStack() as parts:
            engine = parts.enter_context(build_engine(config, model))
            self._loop = parts.enter_context(_running_loop())
            compiler = GrammarCompiler(model, engine.vocab_size)
            self._thread = EngineThread(engine, compiler, self._loop)
            parts.callback(self._thread.stop)
            self._finalizer = weakref.finalize(self, parts.pop_all().close)
        self._room = asyncio.Semaphore(MAX_OPEN_SEQUENCES)
        max_width = MAX_OPTIONAL_PROPERTIES[engine.name]
        self._limits = Limits(engine.vocab_size, engine.max_model_len, max_width)

    def close(self) -> None:
        if self._finalizer.alive:
            self._finalizer()
            del self._thread  # and with it the model

    def plan(self, job: Job) -> JobPlan:
        return plan_job(job, self.served, self._limits)

    def run(self, plans: Iterable[tuple[Key, JobPlan]]) -> Generator[tuple[Key, News]]:
        """Takes plans as there is room for them. Closing it cancels those that are running."""

        async def forward(key: Key, plan: JobPlan) -> None:
            try:
                async with aclosing(run_plan(plan, tokenizer, generate)) as deltas:
                    async for delta in deltas:
                        inbox.put((key, delta))
                inbox.put((key, None))
            except Exception as error:
                inbox.put((key, error))

        self._check_engine()
        inbox: SimpleQueue[tuple[Key, ChoiceDelta | Exception | None]] = SimpleQueue()
        tokenizer, generate = self.served.tokenizer, partial(_generate, self._thread, self._room)
        running: dict[Key, tuple[Future[None], int]] = {}
        waiting, num_open = iter(plans), 0
        try:
            while True:
                while num_open < MAX_OPEN_CHOICES and (entry := next(waiting, None)):
                    self._check_engine()
                    task = asyncio.run_coroutine_threadsafe(forward(*entry), self._loop)
                    running[entry[0]] = task, entry[1].num_choices
                    num_open += entry[1].num_choices
                if not running:
                    return
                try:
                    key, news = inbox.get(timeout=POLL_SECONDS)
                except Empty:
                    self._check_engine()
                    continue
                if not isinstance(news, ChoiceDelta):
                    num_open -= running.pop(key)[1]
                if isinstance(news, Exception) and not isinstance(news, UserError):
                    raise news
                yield key, news
        finally:
            for task, _ in running.values() if self._finalizer.alive else ():
                task.cancel()

    def _check_engine(self) -> None:
        if not self._finalizer.alive:
            raise UserError("The model has been closed.")
        if self._thread.ended.done():
            self._thread.ended.result()


async def _generate(
    thread: EngineThread, room: asyncio.Semaphore, request: Request
) -> AsyncGenerator[Output]:
    """Where a server would refuse a request for its load, the callers' threads wait."""
    async with room, aclosing(thread.generate(request)) as outputs:
        async for output in outputs:
            yield output


@contextmanager
def _running_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """On a thread, since the caller may have a loop of its own, as a notebook does."""

    async def wait() -> None:
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(stopped)

    started: Future[asyncio.AbstractEventLoop] = Future()
    stopped: Future[None] = Future()
    thread = threading.Thread(target=asyncio.run, args=[wait()], name="jobs", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        stopped.set_result(None)
        if thread is not threading.current_thread():  # the collector may close us from there
            thread.join(CLOSE_SECONDS)  # or Python might end before the jobs are cancelled
