"""How models write tool calls and reasoning, one file each."""

from paradraft.core.errors import UserError
from paradraft.text.chat_template import ChatTemplate
from paradraft.text.formats.base import ToolFormat
from paradraft.text.formats.hermes import Hermes
from paradraft.text.formats.llama import Llama

# By their names for --tool-call-parser. The first also serves templates without tools.
TOOL_FORMATS: dict[str, ToolFormat] = {"hermes": Hermes(), "llama3_json": Llama()}


def detect_format(template: ChatTemplate) -> ToolFormat:
    for tool_format in TOOL_FORMATS.values():
        if not template.shows_tools or tool_format.matches(template):
            return tool_format
    raise UserError(
        "The chat template has an unknown format for tool calls. If it is one of "
        f"{' and '.join(TOOL_FORMATS)}, name it with --tool-call-parser."
    )
