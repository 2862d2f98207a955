"""A whole conversation gets through any template, and one that it can show is left alone."""

import json

import pytest
from transformers import AutoTokenizer

from paradraft.gateway.dialects.openai.bodies import ChatBody
from support.jobs import plan
from support.templates import TEMPLATES, make_model

TOOLS = [{"type": "function", "function": {"name": "look", "description": "T0"}}]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
STRICT = """{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even)
or m.role not in ('user', 'assistant') %}{{ raise_exception('Order') }}{% endif %}{% endfor %}"""
ALTERNATING = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}{% endif %}
{% endfor %}"""
ONE_SYSTEM = """{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Late') }}
{% endfor %}"""
AWKWARD = {
    "knows no tools": PLAIN,
    "has only alternating users and assistants": STRICT + PLAIN,
    "drops other roles": PLAIN.replace("messages", "messages if m.role in ('user', 'assistant')"),
    "alternates around calls": ALTERNATING + ONE_SYSTEM + TEMPLATES["mistral_small"],
    "drops later systems": TEMPLATES["hermes"].replace(
        "in messages", "in messages if m.role != 'system' or m == messages[0]"
    ),
    "refuses empty answers": "{% for m in messages if m.role == 'assistant' and not "
    "(m.content or m.tool_calls) %}{{ 1 / 0 }}{% endfor %}" + TEMPLATES["hermes"],
    "lists no tools": TEMPLATES["deepseek_v31"].replace("{{ tools | tojson }}", ""),
    "needs whole tools": "{% for t in tools %}{{ t.function.parameters.type + '' }}{% endfor %}"
    + TEMPLATES["hermes"],
}


def call(text):
    function = {"name": "look", "arguments": json.dumps({"at": text})}
    return {"id": f"call_{text}", "type": "function", "function": function}


def result(text, to):
    return {"role": "tool", "tool_call_id": f"call_{to}", "content": text}


def say(role, text, *calls):
    return {"role": role, "content": text} | ({"tool_calls": [*map(call, calls)]} if calls else {})


SESSION = [
    *(say("system", "T1"), say("developer", "T2"), say("user", "T3"), say("user", "T4")),
    *(say("assistant", "T5", "T6"), result("T7", "T6"), say("system", "T8"), say("user", "T9")),
    *(say("assistant", "", "Ta", "Tb"), result("Tc", "Ta"), result("Td", "Tb")),
]


def prompt_of(model, messages, **fields):
    tokens = plan(model, ChatBody, messages=messages, **fields).prompts[0].request.prompt
    return model.tokenizer.codec.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES | AWKWARD)
def test_no_text_is_lost_or_reordered_and_each_turn_extends_the_last(tmp_path, name):
    model = make_model(tmp_path, template=(TEMPLATES | AWKWARD)[name])
    prompt, texts = prompt_of(model, SESSION, tools=TOOLS), [f"T{n}" for n in "123456789ad"]
    assert sorted(texts, key=prompt.index) == texts
    assert prompt.index("Ta") < prompt.index("Tc") != prompt.index("Tb") < prompt.index("Td")
    assert "T0" in prompt
    assert prompt.startswith(prompt_of(model, SESSION[:6], tools=TOOLS).partition("T7")[0])
    assert "T6" in prompt_of(model, SESSION, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("name", AWKWARD)
@pytest.mark.parametrize(
    "messages",
    [
        [SESSION[3], SESSION[4], SESSION[7], SESSION[5]],
        [SESSION[3], SESSION[4], SESSION[7]],
        [SESSION[3], SESSION[5]],
        [SESSION[3], say("assistant", ""), SESSION[7]],
    ],
    ids=["a late result", "no result", "no call", "no answer"],
)
def test_a_broken_turn_does_not_end_the_conversation(tmp_path, name, messages):
    prompt = prompt_of(make_model(tmp_path, template=AWKWARD[name]), messages, tools=TOOLS)
    assert all(message["content"] in prompt for message in messages)


@pytest.mark.parametrize("fault", ["t.function.parameters.properties.at.type + ''", "t.a.b"])
def test_a_schema_that_the_template_cannot_print_is_still_shown(tmp_path, fault):
    walk = (
        f"{{% for t in tools or [] if t.function.name == 'look' %}}{{{{ {fault} }}}}{{% endfor %}}"
    )
    model = make_model(tmp_path, template=walk + TEMPLATES["hermes"])
    function = {"name": "look", "parameters": {"properties": {"at": {"type": ["integer", "null"]}}}}
    prompt = prompt_of(model, SESSION[2:3], tools=[{"function": function}])
    assert ("integer" in prompt, "You can call" in prompt) == (True, fault == "t.a.b")


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "glm45", "deepseek_v32"])
def test_what_a_template_can_show_is_rendered_as_transformers_does(tmp_path, name):
    model, messages = make_model(tmp_path, template=TEMPLATES[name]), [SESSION[0], *SESSION[2:]]
    theirs = json.loads(json.dumps(messages))
    for made in (one for message in theirs for one in message.get("tool_calls", ())):
        made["function"]["arguments"] = json.loads(made["function"]["arguments"])
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        theirs, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert prompt_of(model, messages, tools=TOOLS) == expected


@pytest.mark.parametrize("template", [PLAIN, "{{ tools }}" + PLAIN.replace("m.role", "'user'")])
def test_a_result_is_explained_where_the_model_could_not_tell_it(tmp_path, template):
    prompt = prompt_of(make_model(tmp_path, "hermes", template=template), SESSION[3:6], tools=TOOLS)
    assert "look" in (result := prompt.rpartition("[user]")[2])
    assert "T7" in result
    assert ("<tool_response>" in result) == ("tools" in template)


def test_a_call_that_is_spelled_out_keeps_its_reasoning(tmp_path):
    model = make_model(
        tmp_path, template=PLAIN + "{{ '<think></think>' if enable_thinking is false }}"
    )
    prompt = prompt_of(
        model, [SESSION[3], SESSION[4] | {"reasoning": "Hm."}, SESSION[5]], tools=TOOLS
    )
    assert "[assistant]<think>Hm.</think>\nT5\n<tool_call>" in prompt


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "hermes"])
def test_arguments_that_were_not_json_do_not_end_the_conversation(tmp_path, name):
    broken = say("assistant", "", "T6")
    broken["tool_calls"][0]["function"]["arguments"] = '{"at": "T6'
    model = make_model(tmp_path, template=TEMPLATES[name])
    assert "T6" in prompt_of(model, [SESSION[3], broken, SESSION[5]], tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "effort", "shown", "budget"),
    [
        ("hermes", "none", "<think></think>", None),
        ("hermes", "low", "", 1024),
        ("hermes", "high", "", None),
        ("openai", "minimal", "Effort: low", None),
        ("openai", "none", "Effort: low", 0),
    ],
)
def test_effort_reaches_the_template_or_else_sets_a_budget(tmp_path, name, effort, shown, budget):
    model, fields = make_model(tmp_path, template=TEMPLATES[name]), {"reasoning_effort": effort}
    assert shown in prompt_of(model, SESSION[2:3], **fields)
    found = plan(model, ChatBody, messages=SESSION[2:3], **fields).budget
    assert (found and found.num_tokens) == budget
