"""Made-up conversations, in words that no template holds by itself."""

from paradraft.core.files import Json

THOUGHT = "Sample.Thought"
USER: Json = {"role": "user", "content": "Sample.Question"}
ANSWER: Json = {"role": "assistant", "content": "Sample.Answer"}
REASONING = dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)
THINKING_PARTS = ANSWER | {"content": [{"type": "thinking", "thinking": THOUGHT}]}

_PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How long"},
    "note": {"type": "string", "description": "Why"},
}
TOOL: Json = {
    "type": "function",
    "function": {
        "name": "sample_forecast",
        "description": "Tells the weather",
        "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["city"]},
    },
}
CALLS: list[Json] = [
    {
        "id": f"call_0123456789{number}",
        "type": "function",
        "function": {"name": "sample_forecast", "arguments": arguments},
    }
    for number, arguments in enumerate(
        [{"city": "Sample.Oslo", "days": 2, "note": 'a "b"\nc'}, {"city": "Sample.Rome"}]
    )
]


def with_calls(calls: list[Json], content: str = "", **reasoning: str) -> list[Json]:
    results = (
        {"role": "tool", "tool_call_id": call["id"], "content": f"Sample.Result{number}"}
        for number, call in enumerate(calls)
    )
    return [USER, ANSWER | {"content": content, "tool_calls": calls} | reasoning, *results]


def chat_of(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"Sample.Text{n}"} for n, role in enumerate(roles)]
