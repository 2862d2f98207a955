"""Outputs on their way from the engine's thread to a stream."""

import asyncio

import pytest

from paradraft.core.generation import Request
from paradraft.verifier.engine_thread import EngineThread
from support.models import generate, make_engine

REQUEST = Request(prompt=[1, 2, 3], max_tokens=30, ignore_eos=True)


@pytest.mark.parametrize(("refused", "num_taken"), [(5, 4), (None, 29)])
def test_an_outlet_gets_nothing_after_it_refuses_and_never_the_end(tiny_model, refused, num_taken):
    offered, taken = [], []

    def outlet(output):
        offered.append(output)
        taken.extend(output.tokens if len(offered) != refused else ())
        return len(offered) != refused

    async def run():
        thread = EngineThread(make_engine(tiny_model), None, asyncio.get_running_loop())
        try:
            return [token async for one in thread.generate(REQUEST, outlet) for token in one.tokens]
        finally:
            thread.stop()

    rest = asyncio.run(run())
    assert len(taken) == num_taken
    assert [taken + rest] == generate(make_engine(tiny_model), [REQUEST])
