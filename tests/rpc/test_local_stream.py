"""Generate calls over a Unix socket."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from itertools import takewhile

import grpc
import pytest

from paradraft.core.errors import OverloadedError, UserError
from paradraft.rpc.local_stream import StreamCall, StreamServer
from paradraft.rpc.verifier_pb2 import (
    FINISH_REASON_LENGTH,
    GenerateRequest,
    GenerateResponse,
    Shortcut,
)

REQUEST = GenerateRequest(prompt=range(3000))


@asynccontextmanager
async def listening(generate):
    with closing(StreamServer(generate)) as server:
        await server.start()
        async with asyncio.timeout(20):
            yield server


async def echo(request, _):
    for token in request.prompt:
        yield GenerateResponse(tokens=[token])
    yield GenerateResponse(finish_reason=FINISH_REASON_LENGTH)


async def read_tokens(shortcut):
    with closing_call(shortcut) as call:
        return [token async for response in call for token in response.tokens]


def closing_call(shortcut):
    call = StreamCall(shortcut, REQUEST)
    call.close = call.cancel
    return closing(call)


def test_many_streams_arrive_whole_and_only_with_the_key():
    async def scenario():
        async with listening(echo) as server:
            streams = await asyncio.gather(*(read_tokens(server.shortcut) for _ in range(9)))
            assert streams == [REQUEST.prompt] * 9
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await read_tokens(Shortcut(name=server.shortcut.name, key=bytes(32)))
        for gone in (server.shortcut, Shortcut()):
            with pytest.raises(ConnectionError):
                StreamCall(gone, REQUEST)

    asyncio.run(scenario())


def test_another_thread_sends_until_the_socket_is_full_and_the_rest_follows_in_order():
    num_hurried = []

    async def hurried_echo(request, hurry):
        responses = [GenerateResponse(tokens=[token]) for token in request.prompt]
        with ThreadPoolExecutor(1) as thread:  # which keeps the caller from reading meanwhile
            num_hurried.append(len(thread.submit(list, takewhile(hurry, responses)).result()))
        for response in responses[num_hurried[0] :]:
            yield response
        yield GenerateResponse(finish_reason=FINISH_REASON_LENGTH)

    async def scenario():
        async with listening(hurried_echo) as server:
            assert await read_tokens(server.shortcut) == REQUEST.prompt

    asyncio.run(scenario())
    assert 0 < num_hurried[0] < len(REQUEST.prompt)


@pytest.mark.parametrize(
    ("error", "code"), [(UserError, "INVALID_ARGUMENT"), (OverloadedError, "RESOURCE_EXHAUSTED")]
)
def test_a_refusal_has_grpcs_code_and_its_reason(error, code):
    async def refuse(*_):
        yield GenerateResponse(tokens=[1])
        raise error("Not today.")

    async def scenario():
        async with listening(refuse) as server:
            with pytest.raises(grpc.aio.AioRpcError) as failure:
                await read_tokens(server.shortcut)
            assert (failure.value.code().name, failure.value.details()) == (code, "Not today.")

    asyncio.run(scenario())


def test_a_bug_is_logged(caplog):
    async def break_down(*_):
        yield {}["a bug"]

    async def scenario():
        async with listening(break_down) as server:
            with pytest.raises(grpc.aio.AioRpcError, match="UNKNOWN"):
                await read_tokens(server.shortcut)

    asyncio.run(scenario())
    assert "KeyError: 'a bug'" in caplog.text


@pytest.mark.parametrize("who_leaves", ["caller", "server"])
def test_when_either_end_leaves_the_other_learns_of_it_at_once(who_leaves):
    async def scenario():
        ended = asyncio.Event()

        async def stall(*_):
            try:
                yield GenerateResponse(tokens=[1])
                await asyncio.Event().wait()
            finally:
                ended.set()

        async with listening(stall) as server:
            with closing_call(server.shortcut) as call:
                await anext(responses := aiter(call))
                leave, error = {
                    "caller": (call.cancel, asyncio.CancelledError),
                    "server": (server.close, grpc.aio.AioRpcError),
                }[who_leaves]
                asyncio.get_running_loop().call_soon(leave)
                with pytest.raises(error):
                    await anext(responses)
                await ended.wait()

    asyncio.run(scenario())
