"""Routing and resuming, over real verifier services whose engines can be made to break."""

import asyncio
import itertools
import random
import socket
import threading
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paradraft.core.errors import UserError
from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.core.settings.services import VerifierSettings
from paradraft.gateway import chores
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.routing import fleet as fleets
from paradraft.gateway.routing.discovery import ByName
from paradraft.gateway.routing.failover import Failover
from paradraft.gateway.routing.swaps import Swaps
from paradraft.speculation.remote.manager import DrafterManager
from paradraft.verifier import worker
from support.models import make_engine, random_tokens, source_of


class CrashError(Exception):
    pass


class Verifier:
    """It comes back on the same port. `before_step` sees the requests that it holds."""

    def __init__(self, model):
        self.model, self.before_step = model, lambda requests: None
        self.address, self.num_crashes, self.prompts = None, 0, []

    async def run(self):
        while True:
            port = int(self.address.split(":")[1]) if self.address else 0
            settings = VerifierSettings(port=port, drain_seconds=1, stall_seconds=1000)
            with suppress(CrashError):
                await worker.serve(
                    source_of(self.model), self._make_engine(), settings, self._listening
                )
            self.num_crashes += 1

    def restart_with(self, *, lookup):
        """As far as its choice of drafter goes."""
        self.engine.driver.manager = DrafterManager(None, lambda *_: None, "", lookup=lookup)

    def _listening(self, address):
        self.address = address

    def _make_engine(self):
        engine = self.engine = make_engine(self.model, max_num_batched_tokens=32)
        self.restart_with(lookup=True)
        engine.driver.install(None, use_lookup=True, fixed_length=3)
        step, add = engine.step, engine.add

        def watched_step(emit):
            self.before_step([sequence.request for sequence in engine._sequences.values()])
            step(emit)

        engine.step = watched_step
        engine.add = lambda *given: self.prompts.append(given[1].prompt) or add(*given)
        return engine


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def routed(model, count):
    verifiers, resumptions = [Verifier(model) for _ in range(count)], []
    tasks = [asyncio.create_task(verifier.run()) for verifier in verifiers]
    await until(lambda: all(verifier.address for verifier in verifiers))
    names = [verifier.address.replace("127.0.0.1", "localhost") for verifier in verifiers]
    fleet = fleets.Fleet(str(model), ByName(names), failover_seconds=60)
    failover = Failover(fleet, lambda: resumptions.append(1))

    async def run(request):
        outputs = [output async for output in failover.generate(request)]
        parts = ("tokens", "logprobs", "prompt_logprobs")
        return [[one for output in outputs for one in getattr(output, part)] for part in parts]

    await fleet.start()
    await until(lambda: len(fleet.ready) == count)
    try:
        yield verifiers, fleet, run, resumptions
    finally:
        await fleet.close()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def request_with(seed, length=70, **fields):
    prompt, sampling = random_tokens(random.Random(seed), length), Sampling(0.9, seed=seed)
    return Request(prompt=prompt, max_tokens=24, sampling=sampling, ignore_eos=True, **fields)


@pytest.fixture(autouse=True)
def _quick_checks(monkeypatch):
    monkeypatch.setattr(fleets, "CHECK_SECONDS", 0.05)


@pytest.mark.parametrize("seed", range(4))
def test_wherever_a_verifier_dies_no_token_or_logprob_is_lost_or_repeated(tiny_model, seed):
    rules = LogitRules(frequency_penalty=0.5, repetition_penalty=1.2, min_tokens=9)
    request = request_with(seed, rules=rules, num_logprobs=2, num_prompt_logprobs=1)
    rng, steps = random.Random(seed), itertools.count()
    fatal = {seed % 3, rng.randrange(6, 12), rng.randrange(16, 22)}  # the first is in the prompt

    def crash_now_and_then(_):
        if next(steps) in fatal:
            raise CrashError

    async def main():
        async with routed(tiny_model, 1 + seed % 2) as (verifiers, _, run, resumptions):
            undisturbed = await run(request)
            for verifier in verifiers:
                verifier.before_step = crash_now_and_then
            assert await run(request) == undisturbed
            assert list(map(len, undisturbed)) == [24, 24, 69]
            assert len(resumptions) == 3

    asyncio.run(main())


def test_a_request_that_kills_verifiers_is_failed_and_its_batch_mates_are_not(tiny_model):
    deadly, others = request_with(0, cache_salt="deadly"), [request_with(n) for n in (1, 2, 3)]

    def crash_on_it(requests):
        if any(request.cache_salt for request in requests):
            raise CrashError

    async def main():
        async with routed(tiny_model, 1) as ((verifier,), _, run, _):
            expected = [await run(request) for request in others]
            verifier.before_step = crash_on_it
            runs = map(run, [deadly, *others])
            failure, *results = await asyncio.gather(*runs, return_exceptions=True)
            assert results == expected
            assert (failure.code, failure.headers) == (
                "kills_verifiers",
                {"x-should-retry": "false"},
            )
            await until(lambda: verifier.num_crashes == 3)

    asyncio.run(main())


def test_requests_spread_by_load_and_a_long_prefix_goes_where_it_is_cached(tiny_model):
    async def main():
        async with routed(tiny_model, 2) as (verifiers, fleet, run, _):
            first_turns = [request_with(seed, 300) for seed in range(4)]
            await asyncio.gather(*map(run, first_turns))
            assert [len(verifier.prompts) for verifier in verifiers] == [2, 2]
            for request in first_turns:
                await until(lambda: not any(replica.load for replica in fleet.ready))
                await run(replace(request, prompt=[*request.prompt, 5, 6]))
            for verifier in verifiers:
                again = [prompt[:-2] for prompt in verifier.prompts[2:]]
                assert sorted(again) == sorted(verifier.prompts[:2])

    asyncio.run(main())


def test_a_stalled_verifier_is_not_ready_and_its_streams_move(tiny_model, monkeypatch):
    monkeypatch.setattr(worker, "UNREADY_SHARE", 0.002)
    request, steps, thaw = request_with(0), itertools.count(), threading.Event()

    async def main():
        async with routed(tiny_model, 2) as ((stalling, other), fleet, run, _):
            expected = await run(request)
            stalling.before_step = lambda _: next(steps) == 9 and thaw.wait()
            try:
                assert await run(request) == await run(request) == expected
                assert (len(other.prompts), fleet.replicas[0].fault) == (2, "it has stalled")
            finally:
                thaw.set()
            await until(lambda: len(fleet.ready) == 2)

    asyncio.run(main())


def test_a_swap_reaches_replicas_that_come_later_but_first_choices_may_differ(tiny_model):
    async def main():
        async with routed(tiny_model, 2) as ((first, second), fleet, _, _):

            async def align(swaps):
                await fleet.glance()
                await swaps.align()
                return [replica.stats.drafter.source for replica in fleet.replicas.values()]

            second.restart_with(lookup=False)
            assert await align(Swaps(fleet, None)) == ["lookup", "none"]
            await Swaps(fleet, None).swap("none")
            first.restart_with(lookup=True)
            assert await align(Swaps(fleet, None)) == ["none", "none"]  # even by another gateway

    asyncio.run(main())


def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    def resolve_to(*hosts):
        def look_up(name, port, *_):
            if not hosts:
                raise socket.gaierror
            return [(socket.AF_INET, 0, 0, "", (host, port)) for host in hosts]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        return asyncio.run(find())

    find = ByName(["verifiers:7"])
    assert resolve_to("127.0.0.2", "127.0.0.3") == {0: "127.0.0.2:7", 1: "127.0.0.3:7"}
    later = {0: "127.0.0.4:7", 1: "127.0.0.3:7"}
    assert resolve_to("127.0.0.3", "127.0.0.4") == resolve_to() == later


def test_a_gateway_that_never_had_a_verifier_refuses_at_once():
    with pytest.raises(ApiError, match="none can be found"):
        asyncio.run(fleets.Fleet("model", ByName([]), 1000).choose(request_with(0)))


def test_a_watcher_that_meets_a_bug_logs_it_and_starts_again(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(chores, "RESTART_SECONDS", 0.01)

    async def main():
        async with routed(tiny_model, 1) as (_, fleet, _, _):
            (replica,) = fleet.ready
            with monkeypatch.context() as patch:
                patch.setattr(replica, "check", lambda _: 1 / 0)
                patch.setattr(fleet, "_discover", lambda: {}["a bug"])
                await until(lambda: "ZeroDivisionError" in caplog.text and "a bug" in caplog.text)
            replica.fault = "only a check clears this"
            await until(lambda: fleet.ready)

    asyncio.run(main())


def test_a_drafter_worker_that_starts_without_memory_may_be_tried_again():
    def provide_drafters(_):
        raise UserError("The drafter did not start: CUDA out of memory. Tried to allocate 8 GiB")

    supervision = SimpleNamespace(provide_drafters=provide_drafters)
    with pytest.raises(ApiError, match="out of memory") as refusal:
        asyncio.run(Swaps(SimpleNamespace(ready=[]), supervision).swap("learned"))
    assert refusal.value.status == 503
