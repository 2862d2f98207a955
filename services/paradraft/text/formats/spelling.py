"""Tools, calls and results as plain text, for a template that would drop them."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from paradraft.text.chat_template import Messages
from paradraft.text.formats.base import ToolFormat


def spell_out_calls(messages: Messages, tool_format: ToolFormat) -> Messages:
    plain = [dict(message) for message in messages]
    for message in plain:
        calls = [tool_format.write(**one["function"]) for one in message.pop("tool_calls", ())]
        message["content"] = "\n".join(filter(None, [message["content"], *calls]))
    return plain


def spell_out_tools(messages: Messages, tools: Sequence[Any], tool_format: ToolFormat) -> Messages:
    plain: list[Mapping[str, Any]] = []
    spelled = spell_out_calls(messages, tool_format)
    for is_result, run in groupby(spelled, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    if not tools:
        return plain
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "Write each call like this:",
        tool_format.write("function_name", {"argument_name": "value"}),
    ]
    if plain[0]["role"] == "system":
        lines.insert(0, plain.pop(0)["content"] + "\n")
    return [{"role": "system", "content": "\n".join(lines)}, *plain]
