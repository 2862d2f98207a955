"""A small chat template for each format of tool calls, which owes nothing to our description."""

from paradraft.core.settings.engine import TextSettings
from paradraft.text.served_model import ServedModel
from support.models import save_byte_tokenizer, source_of

JSON = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + JSON + "}"
BARE = "{{ v if v is string else v | tojson }}"
THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
GEMMA_VALUE = """{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}
{%- endfor %}{{ '}' }}{% elif v is sequence %}[{% for one in v %}{{ value(one) }}
{{- ',' if not loop.last }}{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}"""


def pairs(pair):
    return "{% for k, v in f.arguments.items() %}" + pair + "{% endfor %}"


def template(call, opening="", separator="", closing="", **parts):
    """`~` stands for a line break, which Jinja would trim after a block."""
    usual = {"think": THINK, "text": "{{ m.content }}", "prompt": "", "before": ""}
    think, text, prompt, before = (usual | parts).values()
    calls = (
        f"{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}{closing}"
    )
    source = (
        before + "{% if tools %}{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
        + f"{think}{{% if m.content %}}{text}{{% endif %}}"
        + f"{{% if m.tool_calls %}}{calls}{{% endif %}}"
        + "{% else %}{{ m.content }}{% endif %}<end>{% endfor %}"
        + f"{{% if add_generation_prompt %}}[assistant]{prompt}{{% endif %}}"
    )
    return source.replace("~", "{{ '\\n' }}")


def thinks(opening, closing):
    return THINK.replace("<think>", opening).replace("</think>", closing)


ONLY_ONE = "{% if not loop.first %}{{ raise_exception('One call a message') }}{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>{% endif %}"
R1 = "<｜tool▁calls▁begin｜>", "~", "<｜tool▁calls▁end｜>"
DSML = '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
TEMPLATES = {
    "hermes": template(f"<tool_call>~{OBJECT}~</tool_call>", separator="~", prompt=SWITCH),
    "llama3_json": template(
        ONLY_ONE + OBJECT.replace('"arguments"', '"parameters"'),
        think="",
        text="{{ m.content if not m.tool_calls }}",
    ),
    "qwen3_coder": template(
        "<tool_call>~<function={{ f.name }}>~"
        + pairs("<parameter={{ k }}>~" + BARE + "~</parameter>~")
        + "</function>~</tool_call>",
        separator="~",
    ),
    "seed_oss": template(
        "<seed:tool_call>~<function={{ f.name }}>~"
        + pairs("<parameter={{ k }}>{{ v }}</parameter>~")
        + "</function>~</seed:tool_call>",
        separator="~",
        think=thinks("<seed:think>", "</seed:think>"),
    ),
    "glm45": template(
        "~<tool_call>{{ f.name }}~"
        + pairs("<arg_key>{{ k }}</arg_key>~<arg_value>" + BARE + "</arg_value>~")
        + "</tool_call>"
    ),
    "glm47": template(
        "<tool_call>{{ f.name }}"
        + pairs("<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>")
        + "</tool_call>"
    ),
    "minimax_m2": template(
        '<invoke name="{{ f.name }}">~'
        + pairs('<parameter name="{{ k }}">' + BARE + "</parameter>~")
        + "</invoke>~",
        opening="<minimax:tool_call>~",
        closing="</minimax:tool_call>",
    ),
    "mistral": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON,
        think="",
        text="{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{% if p.thinking %}[THINK]{{ p.thinking }}[/THINK]{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}{% endif %}",
    ),
    "mistral_small": template(
        "{% if c.id | length != 9 %}{{ raise_exception('Nine characters') }}{% endif %}"
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON,
        text="{{ m.content if not m.tool_calls }}",
    ),
    "mistral_nemo": template(OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think=thinks("<|channel>thought~", "~<channel|>"),
        before=GEMMA_VALUE,
    ),
    "openai": template(
        ONLY_ONE + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>" + JSON,
        think=thinks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        text="{% if m.tool_calls %}<|channel|>commentary<|message|>{{ m.content }}<|end|>"
        "<|start|>assistant{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
        before="Effort: {{ reasoning_effort }}",
    ),
    "deepseek_v3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}~```json~"
        f"{JSON}~```<｜tool▁call▁end｜>",
        *R1,
    ),
    "deepseek_v31": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>", *R1
    ),
    "deepseek_v32": template(
        '<｜DSML｜invoke name="{{ f.name }}">~'
        + pairs(f"{DSML}{BARE}</｜DSML｜parameter>~")
        + "</｜DSML｜invoke>~",
        opening="~~<｜DSML｜function_calls>~",
        closing="</｜DSML｜function_calls>",
    ),
    "kimi_k2": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "functionary_v31": template("<function={{ f.name }}>" + JSON + "</function>"),
    "functionary_v32": template(
        ">>>{{ f.name }}~{{ f.arguments + '' }}",
        think="",
        text=">>>all~{{ m.content }}",
        prompt=">>>",
    ),
    "nemotron_v2": template(OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "command_r": template(
        '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ f.name }}", "parameters": '
        + f"{JSON}}}",
        *("<|START_ACTION|>[~  ", ",~  ", "~]<|END_ACTION|>"),
        think=thinks("<|START_THINKING|>", "<|END_THINKING|>"),
        text="<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>",
    ),
    "granite": template(OBJECT, "<|tool_call|>[", ", ", "]"),
}
# Those that are one token in the real vocabularies.
TAGS = """<think> </think> <tool_call> </tool_call> <seed:think> </seed:think>
<seed:tool_call> </seed:tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call>
</minimax:tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call> <tool_call|> <|"|>
<|channel> <channel|> <|channel|> <|message|> <|end|> <|start|> <｜tool▁calls▁begin｜>
<｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜
<|tool_call_begin|> <|tool_call_end|> <|tool_call_argument_begin|> <|tool_calls_section_begin|>
<|tool_calls_section_end|> <|START_ACTION|> <|END_ACTION|> <|START_THINKING|> <|END_THINKING|>
<|START_RESPONSE|> <|END_RESPONSE|> <|tool_call|>""".split()  # noqa: SIM905


def make_model(folder, parser=None, **tokenizer):
    save_byte_tokenizer(folder, **tokenizer)
    (folder / "config.json").write_text("{}")
    return ServedModel(source_of(folder), TextSettings(tool_call_parser=parser))
