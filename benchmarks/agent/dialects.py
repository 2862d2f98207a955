"""Whether a real model thinks, calls a tool and uses its result, in each dialect."""

import json
from typing import NamedTuple

import httpx

from paradraft.core.files import Json

QUESTION = {"role": "user", "content": "What is the temperature in Oslo right now?"}
RESULT, RIGHT = '{"temperature_celsius": -17}', "17"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Gives the current weather in a city"}


class Said(NamedTuple):
    reasoning: str
    text: str
    arguments: list[Json]  # of each call
    history: list[Json]  # with their results


def _post(client: httpx.Client, path: str, **body: object) -> Json:
    usual = {"temperature": 0, "max_tokens": 32000, "thinking_token_budget": 300}
    return client.post(path, json=usual | body).raise_for_status().json()


def _chat(client: httpx.Client, history: list[Json]) -> Said:
    tools = [{"type": "function", "function": NAMED | {"parameters": SCHEMA}}]
    reply = _post(client, "/v1/chat/completions", messages=history, tools=tools)
    calls = (said := reply["choices"][0]["message"]).get("tool_calls", [])
    results = [{"role": "tool", "tool_call_id": one["id"], "content": RESULT} for one in calls]
    arguments = [json.loads(one["function"]["arguments"]) for one in calls]
    reasoning = said.get("reasoning_content", "")
    return Said(reasoning, said["content"] or "", arguments, [*history, said, *results])


def _respond(client: httpx.Client, history: list[Json]) -> Said:
    tools = [{"type": "function", "parameters": SCHEMA} | NAMED]
    items = _post(client, "/v1/responses", input=history, tools=tools)["output"]
    texts = {one["type"]: one["content"][0]["text"] for one in items if "content" in one}
    calls = [one for one in items if one["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": one["call_id"], "output": RESULT}
        for one in calls
    ]
    arguments = [json.loads(one["arguments"]) for one in calls]
    return Said(
        texts.get("reasoning", ""),
        texts.get("message", ""),
        arguments,
        [*history, *items, *results],
    )


def _message(client: httpx.Client, history: list[Json]) -> Said:
    tools = [NAMED | {"input_schema": SCHEMA}]
    blocks = _post(client, "/v1/messages", messages=history, tools=tools)["content"]
    calls = [one for one in blocks if one["type"] == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": one["id"], "content": RESULT} for one in calls
    ]
    turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    reasoning, text = ("".join(one.get(key, "") for one in blocks) for key in ("thinking", "text"))
    return Said(reasoning, text, [one["input"] for one in calls], [*history, *turns])


def check_dialects(client: httpx.Client) -> None:
    seen = set()
    for name, ask in {"Chat": _chat, "Responses": _respond, "Messages": _message}.items():
        first = ask(client, [QUESTION])
        second = ask(client, first.history)
        print(f"{name}: {first[:3]}\n  then {second[:3]}", flush=True)
        is_right = RIGHT in second.text and not {*"<{"} & {*second.text}  # and not an echo
        if not (first.reasoning and first.arguments == [{"city": "Oslo"}] and is_right):
            raise SystemExit(f"{name} did not think, call the tool and give its result.")
        seen.add(repr([first[:3], second[:3]]))
    if len(seen) > 1:
        raise SystemExit("The dialects' texts differ.")
