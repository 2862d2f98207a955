"""What the calls that a model may make are drafted from: their markup, and what they may quote."""

import re
from itertools import islice
from typing import Any

from paradraft.core.files import Json
from paradraft.core.generation import MAX_OUTLINE_TOKENS, Outline
from paradraft.text.conversation import ChatPrompt
from paradraft.text.formats.arguments import JsonObject
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.formats.values import find_types, write_json
from paradraft.text.message_parser import OutputFormat
from paradraft.text.tokenizer import Tokenizer

MAX_KEYS = 16  # of one tool
MAX_PHRASE_LENGTH = 512  # in characters
MAX_QUOTED_LENGTH = 2**14  # likewise

_TEXT, _NUMBER = "ValueGoesHere", 9081726354


def outline_calls(expected: OutputFormat, tokenizer: Tokenizer) -> list[Outline]:
    if not (form := expected.tool_format):
        return []
    outlines, num_tokens = list[Outline](), 0
    for name, parameters in expected.parameters.items():
        phrases = _write_phrases(form, name, parameters)
        outline = [tokenizer.encode(phrase, add_special_tokens=False) for phrase in phrases]
        if (num_tokens := num_tokens + sum(map(len, outline))) > MAX_OUTLINE_TOKENS:
            break
        outlines.append(outline)
    return outlines


def predict_quotes(chat: ChatPrompt, expected: OutputFormat) -> str:
    """The latest results as JSON spells them. Lookup would lose such a copy at every line."""
    if not (expected.tool_format and isinstance(expected.tool_format.arguments, JsonObject)):
        return ""
    results = (part.text for one in chat.messages if one.role == "tool" for part in one.content)
    quotable = "\n".join(text for text in results if "\n" in text)[-MAX_QUOTED_LENGTH:]
    return write_json(quotable)[1:-1]


def _write_phrases(form: ToolFormat, name: str, parameters: Json) -> list[str]:
    """What lies between the values: first if only the required are given, and then if all are."""
    named, listed = parameters.get("properties"), parameters.get("required")
    keys = list(islice(named, MAX_KEYS)) if isinstance(named, dict) else []
    required = [key for key in keys if isinstance(listed, list) and key in listed]
    values = {key: _stand_in(find_types(parameters, key)) for key in keys}
    phrases: list[str] = []
    for given in (required or keys, keys):
        function = {"name": name, "arguments": {key: values[key] for key in given}}
        between = re.split(f"{_TEXT}|{_NUMBER}", form.write([{"function": function}]))
        phrases += between[bool(phrases) :]
    return [phrase[:MAX_PHRASE_LENGTH] for phrase in dict.fromkeys(phrases) if phrase]


def _stand_in(types: set[str]) -> Any:
    return _TEXT if "string" in types else _NUMBER
