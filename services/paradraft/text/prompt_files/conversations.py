"""One row of a prompt file, in any of its spellings, as the chat that a model should answer."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from paradraft.core.files import Json

CHAT_KEYS = ("messages", "conversations", "prompt", "turns")  # the first that a row has counts
TASK_KEYS = ("question", "instruction")  # for a row with none of those
PROMPT_KEYS = CHAT_KEYS + TASK_KEYS

_MATERIAL_KEYS = ("input", "context")  # without which a task cannot be answered
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    **{"developer": "system", "human": "user"},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}


class Chat(NamedTuple):
    """In OpenAI's shapes."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()

    @property
    def fields(self) -> Json:
        """Of a request."""
        return {"messages": self.messages, **({"tools": self.tools} if self.tools else {})}


def parse_chat(row: Any, column: str | None) -> Chat:
    """Raises ValueError with the cause."""
    fields = {"prompt": row} if isinstance(row, str) else fold_keys(row)
    if "custom_id" in fields and isinstance(fields.get("body"), dict):  # a line of OpenAI's batches
        fields = fold_keys(fields["body"])
    key, tools = _choose_key(fields, column), fields.get("tools")
    match fields[key]:
        case str(text) if key not in ("messages", "conversations"):
            is_task = key in TASK_KEYS and not column
            material = [fields.get(name) for name in _MATERIAL_KEYS if is_task]
            if not all(isinstance(part, str) for part in material if part):
                raise ValueError(f"the input of its {key} is not text. See --prompt-column")
            messages = [_message("user", "\n\n".join([text, *filter(None, material)]))]
        case [str(), _, *_] if key not in ("turns", "messages", "conversations"):
            raise ValueError(f"{key} holds several texts. Give each a row of its own")
        case [str(first), *_] if key not in ("messages", "conversations"):
            messages = [_message("user", first)]  # later turns reply to answers that we lack
        case list(items):
            messages = list(map(_parse_message, items))
        case _:
            raise ValueError(f"{key} is not a list of messages")

    while messages and messages[-1]["role"] == "assistant":  # the model gives its own answer
        messages.pop()
    if not messages:
        raise ValueError("every message is the assistant's")
    if key != "messages" and not any(message["content"].strip() for message in messages):
        raise ValueError("the prompt is blank")
    if fields.get("system") and messages[0] != (system := _message("system", fields["system"])):
        if messages[0]["role"] == "system":
            raise ValueError("its system key and its first message differ. Keep one of them")
        messages.insert(0, system)
    is_label = isinstance(fields[key], str) and "{" not in str(tools)  # such as a column of names
    tools = [] if is_label else _parse_tools(tools)
    json.dumps([messages, tools], ensure_ascii=False).encode()  # refuses half of a surrogate pair
    return Chat(messages, tools or ())


def fold_keys(row: Any) -> Json:
    return {key.strip().lower(): row[key] for key in row} if isinstance(row, dict) else {}


def _choose_key(fields: Json, column: str | None) -> str:
    found = [key for key in ([column] if column else PROMPT_KEYS) if fields.get(key)]
    if not found:
        usual = f"one of {', '.join(PROMPT_KEYS)}, or --prompt-column"
        raise ValueError(f"there is no prompt. A row needs {repr(column) if column else usual}")
    if found == [*TASK_KEYS]:
        raise ValueError("it has a question and an instruction. Name one with --prompt-column")
    return found[0]


def _parse_message(given: Any) -> Json:
    match fields := fold_keys(given):
        case {"role": str(role), "tool_calls": [_, *_] as calls}:
            message = _message(role, fields.get("content") or "")
            message["tool_calls"] = list(map(_parse_call, calls))
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            message = _message(role, content)
        case _:
            raise ValueError("a message lacks a role or its text")
    if message["role"] == "tool":
        message |= {key: str(fields[key]) for key in ("tool_call_id", "name") if fields.get(key)}
    return message


def _message(role: str, content: Any) -> Json:
    if role.lower() not in _ROLES:
        raise ValueError(f"the role {role!r} is none of system, user, assistant, tool")
    text = "\n".join(map(_parse_part, content)) if isinstance(content, list) else content
    if not isinstance(text, str):
        raise ValueError("a message lacks a role or its text")
    return {"role": _ROLES[role.lower()], "content": text}


def _parse_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError("a message holds something other than text")


def _parse_call(call: Any) -> Json:
    function = _function_in(call, "a tool call")
    if not isinstance(arguments := function.get("arguments") or "{}", str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _parse_tools(tools: Any) -> list[Json]:
    if tools and isinstance(tools, str):  # as in a table's cell
        try:
            tools = json.loads(tools)
        except (ValueError, RecursionError) as error:
            raise ValueError("its tools are not JSON") from error
    if not isinstance(tools or [], list):
        raise ValueError("its tools are not a list")
    functions = (_function_in(tool, "a tool") for tool in tools or ())
    return [
        {"type": "function", "function": {key: one[key] for key in one if key in _FUNCTION_KEYS}}
        for one in functions
    ]


def _function_in(given: Any, what: str) -> Json:
    match given:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            return dict(function)
    raise ValueError(f"{what} lacks its function's name")
