"""Starts a server, and measures what its API costs. Run it with nothing else running."""

import asyncio
import json
import re
import secrets
import subprocess
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack
from statistics import median
from typing import Any

import httpx
import psutil

CHAT = "/v1/chat/completions"
STORY = "Tell a long story about a lighthouse keeper."
PEOPLE = ["Ada Lovelace", "Marie Curie", "Isaac Newton", "Jane Austen", "Alan Turing"]
TEXT = {"type": "string", "maxLength": 120}
FIELDS = {"name": TEXT, "born": {"type": "integer"}, "country": TEXT, "known_for": TEXT}


def chat(*turns: str, **fields: Any) -> dict[str, Any]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return {"messages": messages, "temperature": 0, "cache_salt": secrets.token_hex(8), **fields}


def schema_of(fields: dict[str, Any]) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return {"json": {**closed, "properties": fields, "required": list(fields)}}


async def timed(http: httpx.AsyncClient, body: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    began = time.perf_counter()
    reply = (await http.post(CHAT, json=body)).raise_for_status().json()
    return time.perf_counter() - began, reply


async def chunk_times(http: httpx.AsyncClient, max_tokens: int) -> list[float]:
    body = chat(STORY, stream=True, max_tokens=max_tokens, ignore_eos=True, speculation=False)
    async with http.stream("POST", CHAT, json=body) as response:
        return [time.perf_counter() async for line in response.aiter_lines() if "choices" in line]


async def count_open(http: httpx.AsyncClient) -> float:
    lines = (await http.get("/metrics")).text
    return sum(map(float, re.findall(r"^vllm:num_requests_\w+{.* (\S+)$", lines, re.MULTILINE)))


async def measure_chunks(http: httpx.AsyncClient, gateway: psutil.Process) -> None:
    for users, max_tokens in ((1, 600), (16, 150)):
        before = sum(gateway.cpu_times()[:2])
        streams = await asyncio.gather(*(chunk_times(http, max_tokens) for _ in range(users)))
        cost = (sum(gateway.cpu_times()[:2]) - before) / sum(map(len, streams))
        print(f"Gateway CPU a chunk, {users} streams: {1000 * cost:.2f} ms")


async def measure_probes(http: httpx.AsyncClient) -> None:
    body = json.dumps(chat(STORY, stream=True, max_tokens=4000, ignore_eos=True))
    request = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    async with AsyncExitStack() as clients:
        for _ in range(500):
            _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
            clients.callback(writer.close)
            writer.write(request.encode())
        while await count_open(http) < 500:
            await asyncio.sleep(0.1)
        times: dict[str, list[float]] = {"/health": [], "/metrics": []}
        for path in [*times] * 150:
            began = time.perf_counter()
            (await http.get(path)).raise_for_status()
            times[path].append(1000 * (time.perf_counter() - began))
            await asyncio.sleep(0.05)
    left = time.perf_counter()
    while not re.search(r"kv_cache_usage_perc{.* 0\.0\n", (await http.get("/metrics")).text):
        await asyncio.sleep(0.02)
    for path, own in times.items():
        print(f"{path} beside 500 streams: median {median(own):.0f} ms, most {max(own):.0f} ms")
    print(f"All blocks free after they leave: {time.perf_counter() - left:.2f} s")


async def measure_second_turn(http: httpx.AsyncClient) -> None:
    text, ratios = " ".join(f"Item {n} is here." for n in range(264)), []
    for _ in range(3):
        cold, reply = await timed(http, first := chat(text, max_tokens=1))
        answer = (await timed(http, first | {"max_tokens": 32}))[1]["choices"][0]["message"]
        second = chat(text, answer["content"], "And the last?", max_tokens=1)
        warm, _ = await timed(http, second | {"cache_salt": first["cache_salt"]})
        ratios.append(cold / warm)
    length = reply["usage"]["prompt_tokens"]
    print(f"First token of a second turn on {length} tokens: {median(ratios):.0f} times sooner")


async def measure_schemas(http: httpx.AsyncClient) -> None:
    seconds = Counter[bool]()
    for turn, person in enumerate(PEOPLE * 2):
        fields = {"structured_outputs": schema_of(FIELDS), "max_tokens": 150}
        for is_on in (True, False)[:: (-1) ** turn]:
            body = chat(f"Describe {person} in JSON.", speculation=is_on, **fields)
            seconds[is_on] += (await timed(http, body))[0]
    print(f"JSON-schema output with speculation: {seconds[False] / seconds[True]:.2f}x")

    large = {f"f{n}": {"type": "integer", "minimum": n, "maximum": n**3} for n in range(2500)}
    stream = asyncio.create_task(chunk_times(http, 300))
    await asyncio.sleep(0.5)
    took, _ = await timed(http, chat("Hi", structured_outputs=schema_of(large), max_tokens=1))
    times = await stream
    gap = max(map(float.__sub__, times[1:], times))
    print(f"Longest gap in a stream while a large schema takes {took:.1f} s: {1000 * gap:.0f} ms")


async def main() -> None:
    command = [sys.executable, "-m", "paradraft", "serve", "--port=0"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            (url,) = re.findall(r"http://[\d.:]+", gateway.stdout.readline())
            async with httpx.AsyncClient(base_url=url, timeout=120) as http:
                await chunk_times(http, 16)
                await measure_chunks(http, gateway)
                await measure_second_turn(http)
                await measure_schemas(http)
                await measure_probes(http)
        finally:
            gateway.terminate()


asyncio.run(main())
