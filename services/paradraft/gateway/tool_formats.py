"""How models write tool calls, and how to tell one about tools when its template cannot."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from paradraft.core.errors import UserError
from paradraft.gateway.chat_template import ChatTemplate, Messages


class ToolFormat(NamedTuple):
    opening: str
    closing: str  # without one, the opening is optional and calls begin the message
    arguments_key: str


HERMES = ToolFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = ToolFormat("<|python_tag|>", "", "parameters")
TOOL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA}


def detect_format(template: ChatTemplate) -> ToolFormat:
    source = template.source
    if not template.shows_tools or (HERMES.opening in source and "<function=" not in source):
        return HERMES
    if is_llamas(template):
        return LLAMA
    raise UserError(
        "The chat template has an unknown format for tool calls. If it is one of "
        f"{' and '.join(TOOL_FORMATS)}, name it with --tool-call-parser."
    )


def is_llamas(template: ChatTemplate) -> bool:
    return "ipython" in template.source  # its name for the role of a tool


def split_calls(messages: Messages) -> Messages:
    """One call a message, which is all that Llama's templates take."""
    split: list[Mapping[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            split += [{**message, "tool_calls": [call]} for call in calls]
        else:
            split.append(message)
    return split


def spell_out_tools(messages: Messages, tools: Sequence[Any], tags: ToolFormat) -> Messages:
    """The same chat in plain messages, for a template that would drop tools, calls and results."""
    plain: list[dict[str, Any]] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in map(dict, run):
            calls = [_write_call(tags, **one["function"]) for one in message.pop("tool_calls", ())]
            plain.append(
                message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
            )
    if not tools:
        return plain

    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "Write each call like this:",
        _write_call(tags, "function_name", {"argument_name": "value"}),
    ]
    if plain[0]["role"] == "system":
        lines.insert(0, plain.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *plain]


def _write_call(tags: ToolFormat, name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, tags.arguments_key: arguments}, ensure_ascii=False)
    return f"{tags.opening}\n{call}\n{tags.closing}" if tags.closing else call
