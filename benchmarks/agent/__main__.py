"""python -m agent record|replay|next-turn|dialects, with benchmarks/ on PYTHONPATH."""

import argparse
import json
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import httpx

from agent.dialects import check_dialects
from agent.workspace import FILES, SYSTEM, TASKS, TOOLS, use_tool
from paradraft.bench.events import read_events
from paradraft.bench.report import align
from paradraft.core.files import Json

CHAT = "/v1/chat/completions"
RECORDING = Path(__file__).with_name("recording.json")
USUAL = {"tools": TOOLS, "temperature": 0, "max_tokens": 400, "reasoning_effort": "none"}
MAX_TURNS_A_TASK = 2
HISTORY_TOKENS = 6000


class Turn(NamedTuple):
    tokens: list[int]
    first_seconds: float  # until the first token
    seconds: float
    usage: Json


def time_turn(client: httpx.Client, messages: list[Json], **fields: object) -> Turn:
    body = USUAL | {"messages": messages, "stream": True, "return_token_ids": True} | fields
    body["stream_options"] = {"include_usage": True}
    began, first, tokens = time.perf_counter(), 0.0, []
    with client.stream("POST", CHAT, json=body) as response:
        for event in read_events(response.raise_for_status().iter_bytes()):
            first = first or time.perf_counter() - began
            tokens += [token for choice in event["choices"] for token in choice["token_ids"]]
    return Turn(tokens, first, time.perf_counter() - began, event["usage"])


def record(client: httpx.Client) -> None:
    """The model works through the tasks by itself."""
    files, messages = dict(FILES), [{"role": "system", "content": SYSTEM}]
    for task in TASKS:
        messages.append({"role": "user", "content": task})
        for _ in range(MAX_TURNS_A_TASK):
            reply = client.post(CHAT, json=USUAL | {"messages": messages}).raise_for_status().json()
            messages.append(said := reply["choices"][0]["message"])
            print(json.dumps(said), flush=True)
            for call in said.get("tool_calls", ()):
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                result = use_tool(files, name, json.loads(arguments))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            if "tool_calls" not in said:
                break
    RECORDING.write_text(json.dumps(messages, indent=1) + "\n")


def list_requests() -> Iterator[list[Json]]:
    messages = json.loads(RECORDING.read_text())
    return (messages[:n] for n, message in enumerate(messages) if message["role"] == "assistant")


def replay(client: httpx.Client) -> None:
    """Each way has a new salt, so it begins with no cached prefix and no past answer."""
    ways = {on: {"speculation": on, "cache_salt": secrets.token_hex()} for on in (False, True)}
    turns: dict[bool, list[Turn]] = {False: [], True: []}
    for number, messages in enumerate(list_requests()):
        for is_on in sorted(ways, reverse=bool(number % 2)):
            turns[is_on].append(time_turn(client, messages, **ways[is_on]))
    rows = [["Turn", "Tokens", "Same", "Plain s (first token)", "With drafts s (first token)"]]
    for number, (plain, fast) in enumerate(zip(*turns.values(), strict=True), 1):
        times = [f"{one.seconds:.1f} ({one.first_seconds:.1f})" for one in (plain, fast)]
        rows.append([str(number), str(len(plain.tokens)), str(plain.tokens == fast.tokens), *times])
    print(align(rows))
    whole = [sum(one.seconds for one in own) for own in turns.values()]
    writing = [sum(one.seconds - one.first_seconds for one in own) for own in turns.values()]
    for name, (plain_seconds, seconds) in {"In all": whole, "After first tokens": writing}.items():
        print(f"{name}: {plain_seconds:.1f} s and {seconds:.1f} s, {plain_seconds / seconds:.2f}x")


def time_next_turn(client: httpx.Client) -> None:
    """The recording is repeated until it is long enough. Each further turn reads a file."""
    system, *recorded = json.loads(RECORDING.read_text())
    history, salt = [system], secrets.token_hex()
    for message in recorded * 20:
        body = {"messages": history, "tools": TOOLS}
        if (
            message["role"] == "user"
            and client.post("/tokenize", json=body).json()["count"] >= HISTORY_TOKENS
        ):
            break
        history.append(message)
    history.append({"role": "user", "content": TASKS[0]})
    cold, turns = time_turn(client, history, cache_salt=salt, max_tokens=1), []
    for path in [*FILES] * 2:
        function = {"name": "read_file", "arguments": json.dumps({"path": path})}
        history.append({"role": "assistant", "tool_calls": [{"id": path, "function": function}]})
        history.append({"role": "tool", "tool_call_id": path, "content": FILES[path]})
        turns.append(time_turn(client, history, cache_salt=salt, max_tokens=1))
    for one in (cold, *turns):
        cached = one.usage["prompt_tokens_details"]["cached_tokens"]
        print(f"{one.usage['prompt_tokens']} tokens, {cached} cached: {one.seconds:.2f} s")
    print(f"{cold.seconds / median(one.seconds for one in turns):.1f}x sooner, by the median")


def main() -> None:
    modes = {
        "record": record,
        "replay": replay,
        "next-turn": time_next_turn,
        "dialects": check_dialects,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of a running server")
    args = parser.parse_args()
    with httpx.Client(base_url=args.url, timeout=None) as client:
        modes[args.mode](client)


if __name__ == "__main__":
    main()
