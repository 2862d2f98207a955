"""The formats of tool calls, by their names for --tool-call-parser. Most are vLLM's names."""

from paradraft.text.formats.arguments import QuotedValues, TaggedPairs
from paradraft.text.formats.tool_format import ToolFormat

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DSML_PAIR = '<｜DSML｜parameter name="$key" string="{}">$value</｜DSML｜parameter>\n'

HERMES = ToolFormat(
    f"<tool_call>\n{_OBJECT}\n</tool_call>",
    other_heads=['<tool_call>{"name": "$name", "parameters":'],
    announcement='<tool_call>{"name":',
)

TOOL_FORMATS = {
    "hermes": HERMES,
    "llama3_json": ToolFormat(
        '{"name": "$name", "parameters": $arguments}',
        separator="; ",
        optional_opening="<|python_tag|>",
        other_heads=['{"name": "$name", "arguments":'],
    ),
    "qwen3_coder": ToolFormat(
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        TaggedPairs("<parameter=$key>\n$value\n</parameter>\n"),
        other_heads=["<function=$name>"],
    ),
    "seed_oss": ToolFormat(
        "<seed:tool_call>\n<function=$name>\n$arguments</function>\n</seed:tool_call>",
        TaggedPairs("<parameter=$key>$value</parameter>\n"),
    ),
    "glm45": ToolFormat(
        "<tool_call>$name\n$arguments</tool_call>",
        TaggedPairs("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    ),
    "glm47": ToolFormat(
        "<tool_call>$name$arguments</tool_call>",
        TaggedPairs("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
        separator="",
    ),
    "minimax_m2": ToolFormat(
        '<invoke name="$name">\n$arguments</invoke>',
        TaggedPairs('<parameter name="$key">$value</parameter>\n'),
        opening="<minimax:tool_call>\n",
        closing="\n</minimax:tool_call>",
    ),
    "mistral": ToolFormat(
        "[TOOL_CALLS]$name[ARGS]$arguments",
        separator="",
        other_heads=["[TOOL_CALLS]$name[CALL_ID]$id[ARGS]", "[TOOL_CALLS]$name"],
    ),
    "mistral_small": ToolFormat(
        "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
        separator="",
        other_heads=["[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name"],
    ),
    "mistral_nemo": ToolFormat(_OBJECT, opening="[TOOL_CALLS][", separator=", ", closing="]"),
    "gemma4": ToolFormat(
        "<|tool_call>call:$name$arguments<tool_call|>", QuotedValues('<|"|>'), separator=""
    ),
    "openai": ToolFormat(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        separator=None,
        other_heads=[
            f"{address}{kind}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for address in (f"{channel} to=functions.$name", f"to=functions.$name{channel}")
            for kind in ("<|constrain|>json", " json", " code", "")
        ],
    ),
    "deepseek_v3": ToolFormat(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        opening=_DEEPSEEK_CALLS[0],
        closing=_DEEPSEEK_CALLS[1],
    ),
    "deepseek_v31": ToolFormat(
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        opening=_DEEPSEEK_CALLS[0],
        separator="",
        closing=_DEEPSEEK_CALLS[1],
    ),
    "deepseek_v32": ToolFormat(
        '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>',
        TaggedPairs(_DSML_PAIR.format("true"), json_pair=_DSML_PAIR.format("false")),
        opening="<｜DSML｜function_calls>\n",
        closing="\n</｜DSML｜function_calls>",
    ),
    "kimi_k2": ToolFormat(
        "<|tool_call_begin|>functions.$name:$number"
        "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        separator="",
        closing="<|tool_calls_section_end|>",
    ),
    "functionary_v31": ToolFormat("<function=$name>$arguments</function>", separator=""),
    "functionary_v32": ToolFormat(">>>$name\n$arguments", separator=""),
    "nemotron_v2": ToolFormat(
        _OBJECT, opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>"
    ),
    "command_r": ToolFormat(
        '{"tool_call_id": "$number", "tool_name": "$name", "parameters": $arguments}',
        opening="<|START_ACTION|>[\n    ",
        separator=",\n    ",
        closing="\n]<|END_ACTION|>",
    ),
    "granite": ToolFormat(
        _OBJECT,
        opening="<|tool_call|>[",
        separator=", ",
        closing="]",
        announcement="<|tool_call|> followed by a JSON list",
    ),
}
