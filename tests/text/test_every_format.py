"""Each format of calls, from its template through its grammar to its parser."""

import json
import random

import jsonschema
import pytest

from paradraft.core.errors import UserError
from paradraft.gateway.dialects.openai.bodies import ChatBody
from paradraft.text.formats.catalogue import TOOL_FORMATS
from support.jobs import answer_at_random, compile_grammar, complete, plan, read_reply
from support.processes import ask
from support.templates import JSON, OBJECT, TAGS, TEMPLATES, make_model, template

TEXTS = ["1", "true", "None", " a ", "\n", "x\ny\n", '"', "\\", "}", "é🦄", "<b>", "a, b: c", "[]"]
TEXTS += ["</parameter> or", "</tool_call> x", ""]
VALUES = {
    "text": ({"type": "string"}, lambda rng: "".join(rng.choices(TEXTS, k=rng.randint(1, 3)))),
    "count": ({"type": "integer"}, lambda rng: rng.randint(-9, 99)),
    "ratio": ({"type": ["number", "null"]}, lambda rng: rng.choice([None, 0.5, -2])),
    "flag": ({"$ref": "#/$defs/flag"}, lambda rng: rng.random() < 0.5),
    "label": ({"anyOf": [{"type": "string"}, {"type": "null"}]}, lambda r: r.choice([None, "7"])),
    "items": ({"type": "array"}, lambda rng: [{"a": [rng.choice(TEXTS[:-3]), None, True]}, 1]),
}
ANYTHING = {
    "properties": {key: schema for key, (schema, _) in VALUES.items()},
    "$defs": {"flag": {"type": "boolean"}},
}
TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}}}
STRICT = {
    "get": {
        "type": "object",
        "properties": {
            "a": {"type": "boolean"},
            "code": {"type": "string", "pattern": "^[0-9]{3}$"},
            "kind": {"enum": ["x y", "x", 7]},
            "name": {"type": ["string", "null"], "maxLength": 3},
            "tree": {"$ref": "#/$defs/tree"},
        },
        "required": ["code"],
        "additionalProperties": False,
        "$defs": {"tree": TREE | {"type": "object", "additionalProperties": False}},
    },
    "get_all": {
        "properties": {"m": {"type": "boolean"}, "n": {"enum": [1, 12]}, "o": {"const": "3"}},
        "required": ["m"],
        "anyOf": [{"required": ["n"]}, {"required": ["o"]}],
        "additionalProperties": False,
    },
}


def as_tools(schemas, **more):
    return [{"function": {"name": k, "parameters": one, **more}} for k, one in schemas.items()]


def calls_of(choice):
    functions = (call["function"] for call in choice["message"].get("tool_calls", ()))
    return [(one["name"], json.loads(one["arguments"])) for one in functions]


@pytest.fixture(params=TOOL_FORMATS)
def name(request):
    return request.param


@pytest.fixture(params=["special", "spelled"])
def model(request, name, tmp_path):
    tags = [tag for tag in TAGS if request.param == "special" and tag in TEMPLATES[name]]
    return make_model(tmp_path, template=TEMPLATES[name], special=tags)


def write_answer(model, tools, calls, **fields):
    """The job, and the tokens of that message as the template shows it in a later prompt."""
    job = plan(model, ChatBody, messages=ask("Hi"), tools=tools)
    functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls)
    made = [{"id": f"call_{n}", "function": one} for n, one in enumerate(functions)]
    messages = [*ask("Hi"), {"role": "assistant", "tool_calls": made, **fields}]
    later = plan(model, ChatBody, messages=messages, tools=tools, add_generation_prompt=False)
    before, whole = (one.prompts[0].request.prompt for one in (job, later))
    assert whole[: len(before)] == before
    return job, whole[len(before) :]


def test_random_calls_come_back_from_their_template_however_they_are_cut(model, name):
    rng, tools = random.Random(0), as_tools({"get": ANYTHING, "get_all": ANYTHING})
    is_single, thinks = (
        name in ("llama3_json", "openai"),
        "llama" not in name and "y_v32" not in name,
    )
    for _ in range(25):
        calls = [
            (tool, {key: VALUES[key][1](rng) for key in rng.sample([*VALUES], rng.randint(0, 6))})
            for tool in rng.choices(["get", "get_all"], k=rng.randint(0, 1 if is_single else 3))
        ]
        has_text = not calls or (name != "llama3_json" and rng.random() < 0.5)
        said = {
            "content": "Let me <b>see" * has_text,
            "reasoning": rng.choice(["", "Hm."]) * thinks,
        }
        job, tokens = write_answer(model, tools, calls, **said)
        assert job.expected.tool_format is TOOL_FORMATS[name]
        choice = read_reply(model, job, tokens, rng)
        assert calls_of(choice) == calls
        assert {key: choice["message"].get(key) or "" for key in said} == said
        assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


def test_wherever_a_call_is_cut_no_markup_becomes_text(model):
    job, tokens = write_answer(model, as_tools({"get": ANYTHING}), [("get", {"text": "a"})])
    for end in range(1, len(tokens)):
        pieces = complete(model, job, tokens[:end], lambda: 4, "length")
        text = "".join(piece.delta.content for piece in pieces).strip()
        assert (
            text in ("", "<", "[")
            or '{"name": "'.startswith(text)
            or "to=functions".startswith(text)
        )


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_all_that_a_grammar_allows_is_valid_calls(model, name, tmp_path, choice):
    rng, form, seen = random.Random(0), TOOL_FORMATS[name], set()
    layout = plan(model, ChatBody, messages=ask("Hi")).expected.layout
    fields = {"tools": as_tools(STRICT, strict=True), "tool_choice": choice}
    tastes = [layout.end_think, form.trigger or "{", "\n"]
    num_wanted = 7 if choice == "required" else 2
    for number in range(30):
        if number >= 10 and len(seen) >= num_wanted:
            break
        for tool, arguments in calls_of(answer_at_random(model, tmp_path, rng, tastes, **fields)):
            jsonschema.validate(arguments, STRICT[tool])
            seen |= {tool, *arguments}
    assert len(seen) >= num_wanted


def test_a_grammar_allows_what_the_format_writes(model, name, tmp_path):
    form, tools = TOOL_FORMATS[name], as_tools({"get": ANYTHING, "get_all": {}})
    arguments = {"text": "a <b>\n", "count": 3, "ratio": None, "label": "x", "items": [{"a": [1]}]}
    calls = [("get", arguments), ("get_all", {})][: 1 if form.separator is None else 2]
    job = plan(model, ChatBody, messages=ask("Hi"), tools=tools, tool_choice="required")
    text = form.write([{"function": {"name": tool, "arguments": one}} for tool, one in calls])
    tokens = [*model.tokenizer.encode(text.removeprefix(job.expected.prefilled)), 0]
    grammar = compile_grammar(model, tmp_path, job)
    for place, token in enumerate(tokens):
        assert not grammar.forbidden_tokens()[token], model.tokenizer.codec.decode(tokens[:place])
        grammar.advance(token)
    assert calls_of(read_reply(model, job, tokens, random.Random(0))) == calls


def test_a_format_fills_the_text_of_any_layout(model, tmp_path):
    layout = plan(model, ChatBody, messages=ask("Hi")).expected.layout
    rng, fields = random.Random(0), {"structured_outputs": {"choice": ["yes", "no"]}}
    choices = [
        answer_at_random(model, tmp_path, rng, [layout.end_think], **fields) for _ in range(9)
    ]
    assert {choice["message"]["content"] for choice in choices} <= {"yes", "no"}


@pytest.mark.parametrize(
    "unknown",
    [
        template(f"<call>{OBJECT}</call>"),
        template("<call>" + OBJECT.replace('"arguments"', '"parameters"') + "</call>"),
        template("<tool_call>{{ f.name }}(" + JSON + ")</tool_call>"),
        template(f"<tool_call>{OBJECT}</tool_call>", separator="<and>"),
        template("<tool_call><function={{ f.name }}>" + JSON + "</function></tool_call>"),
    ],
)
def test_a_format_that_only_resembles_a_known_one_is_refused(tmp_path, unknown):
    model = make_model(tmp_path, template=unknown)
    assert plan(model, ChatBody, messages=ask("Hi"))
    with pytest.raises(UserError, match="--tool-call-parser"):
        plan(model, ChatBody, messages=ask("Hi"), tools=as_tools(STRICT))


def test_a_strict_keyword_that_bare_values_cannot_keep_is_refused(tmp_path):
    model = make_model(tmp_path, template=TEMPLATES["qwen3_coder"])
    schemas = {"get": {"properties": {"at": {"type": "string", "format": "ipv6"}}}}
    assert plan(
        model, ChatBody, messages=ask("Hi"), tools=as_tools(schemas), tool_choice="required"
    )
    with pytest.raises(UserError, match="'format', which cannot be enforced"):
        plan(model, ChatBody, messages=ask("Hi"), tools=as_tools(schemas, strict=True))


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        (
            "openai",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.get <|constrain|>json<|message|>{"text": "1"}',
            "So",
        ),
        ("qwen3_coder", "<function=get>\n<parameter=text>\n1\n</parameter>\n</function>", None),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get>\n<parameter=text>\n1\n</function>\n</tool_call>",
            None,
        ),
        ("qwen3_coder", "<tool_call><function=get><parameter=text>1</parameter></tool_call>", None),
        ("mistral_small", 'So[TOOL_CALLS]get[ARGS]{"text": "1"}', "So"),
        ("functionary_v32", 'all\n>>> all(x)>>>get\n{"text": "1"}', ">>> all(x)"),
    ],
)
def test_what_models_write_beside_their_templates_spelling(model, name, text, content):
    job = plan(model, ChatBody, messages=ask("Hi"), tools=as_tools({"get": ANYTHING}))
    choice = read_reply(model, job, [*model.tokenizer.encode(text), 0], random.Random(0))
    assert (choice["message"]["content"], calls_of(choice)) == (content, [("get", {"text": "1"})])


def test_a_forgotten_end_tag_swallows_neither_the_next_value_nor_the_next_call(tmp_path):
    model = make_model(tmp_path, template=TEMPLATES["qwen3_coder"])
    job = plan(model, ChatBody, messages=ask("Hi"), tools=as_tools({"get": ANYTHING}))
    text = "<tool_call>\n<function=get>\n<parameter=text>\na\n"
    text += "<parameter=count>\n2\n</function>\n</tool_call>\n"
    choice = read_reply(model, job, [*model.tokenizer.encode(text * 2), 0], random.Random(0))
    assert calls_of(choice) == [("get", {"text": "a", "count": 2})] * 2
