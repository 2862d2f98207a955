"""Templates, grammars and parsers agree, for each way in which models write calls."""

import json
import random

import jsonschema
import pytest

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import TextSettings
from paradraft.gateway.api_errors import ApiError
from paradraft.gateway.dialects.openai.bodies import ChatBody
from paradraft.text.served_model import ServedModel
from paradraft.verifier.grammar import GrammarCompiler
from support.jobs import answer_at_random, complete, plan
from support.models import source_of
from support.processes import ask
from support.templates import TAGS, TEMPLATES, make_model

QWEN = TEMPLATES["hermes"]
FAMILIES = {
    "qwen": {"template": QWEN, "added": TAGS},
    "qwen with special tags": {"template": QWEN, "special": TAGS},
    "qwen with spelled tags": {"template": QWEN},
    "llama": {"template": TEMPLATES["llama3_json"], "special": ["<|python_tag|>"]},
    "no tools in the template": {},
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "hot": {"type": "boolean"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Łódź }"]}},
}
SCHEMAS = {"weather": PARAMETERS, "time": {"maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(params=FAMILIES)
def model(request, tmp_path):
    return make_model(tmp_path, **FAMILIES[request.param])


def valid_calls(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    return [call["name"] for call in calls]


@pytest.mark.parametrize(
    ("fields", "possible", "counts"),
    [
        ({"tool_choice": "required"}, {"weather", "time"}, {1, 2}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"weather", "time"}, {1}),
        ({"tool_choice": {"type": "function", "function": {"name": "weather"}}}, {"weather"}, {1}),
    ],
)
def test_whatever_a_forced_choice_allows_is_valid_calls(model, tmp_path, fields, possible, counts):
    rng, names, seen_counts = random.Random(0), set(), set()
    for opens in [False, True] * 10:
        choice = answer_at_random(
            model, tmp_path, rng, tools=TOOLS, chat_template_kwargs={"opens": opens}, **fields
        )
        assert choice["message"]["content"] is None
        names.update(called := valid_calls(choice))
        seen_counts.add(min(2, len(called)))
    assert (names, seen_counts) == (possible, counts)


def test_strict_tools_are_valid_when_the_model_chooses(model, tmp_path):
    rng, tools = (
        random.Random(0),
        [{"function": one["function"] | {"strict": True}} for one in TOOLS],
    )
    choices = [answer_at_random(model, tmp_path, rng, tools=tools) for _ in range(80)]
    assert {bool(valid_calls(choice)) for choice in choices} == {False, True}
    form = plan(model, ChatBody, messages=ask("Hi"), tools=tools).expected.tool_format
    opening = form.trigger or form.optional_opening
    assert not any(opening in (choice["message"]["content"] or "") for choice in choices)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "qwen" in name])
def test_a_format_begins_after_the_reasoning(tmp_path, family):
    model, rng = make_model(tmp_path, **FAMILIES[family]), random.Random(0)

    def has_reasoned(**variables):
        fields = {"structured_outputs": {"json": PARAMETERS}, "chat_template_kwargs": variables}
        message = answer_at_random(model, tmp_path, rng, **fields)["message"]
        jsonschema.validate(json.loads(message["content"]), PARAMETERS)
        return "reasoning" in message

    assert any([has_reasoned() for _ in range(20)])  # noqa: C419
    assert any([has_reasoned(opens=True) for _ in range(20)])  # noqa: C419
    assert not any(has_reasoned(enable_thinking=False) for _ in range(20))


def test_tools_calls_and_results_reach_the_prompt(model):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [
        *ask("Is it hot?"),
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "tool_call_id": "1", "content": "Snow"},
    ]

    def prompt(**fields):
        job = plan(model, ChatBody, messages=messages, tools=TOOLS, **fields)
        return model.tokenizer.codec.decode(job.prompts[0].request.prompt)

    order = [json.dumps(PARAMETERS, ensure_ascii=False), "hot?", '{"city": "Oslo"}', "Snow"]
    assert sorted(order, key=prompt().index) == order
    assert "Łódź" not in prompt(tool_choice="none")


def test_a_call_that_is_cut_off_is_not_reported_as_made(tmp_path):
    model = make_model(tmp_path)
    job = plan(model, ChatBody, messages=ask("Hi"), tools=TOOLS, stop="Oslo")
    tokens = model.tokenizer.encode('<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}')
    assert complete(model, job, tokens, lambda: 3)[-1].finish_reason == "stop"


def test_reasoning_that_the_client_began_goes_on(tmp_path):
    model, begun = make_model(tmp_path), {"role": "assistant", "content": "<think>Let me"}
    job = plan(model, ChatBody, messages=[*ask("Hi"), begun], continue_final_message=True)
    (piece,) = complete(model, job, [*model.tokenizer.encode(" see</think>No"), 0], lambda: 99)
    assert (piece.delta.reasoning, piece.delta.content) == (" see", "No")


def test_a_forced_call_leaves_no_markup_wherever_it_is_cut(model):
    job = plan(model, ChatBody, messages=ask("Hi"), tools=TOOLS, tool_choice="required")
    call = {"function": {"name": "time", "arguments": {}}}
    call = job.expected.tool_format.optional_opening + job.expected.tool_format.write([call])
    tokens = model.tokenizer.encode(call)
    for end in range(1, len(tokens)):
        pieces = complete(model, job, tokens[:end], lambda: 3, "length")
        assert not any(piece.delta.content for piece in pieces)


@pytest.mark.parametrize(
    "begun", ['{"city": "', '{"city":"Ł', '\n{\n  "city": "Oslo",\n', '<think>a</think>\n{"ci', ""]
)
def test_a_continued_message_fits_the_format_as_a_whole(model, tmp_path, begun):
    messages, rng = [*ask("Hi"), {"role": "assistant", "content": begun}], random.Random(0)
    fields = {"structured_outputs": {"json": PARAMETERS}, "continue_final_message": True}
    for _ in range(5):
        rest = answer_at_random(model, tmp_path, rng, messages=messages, **fields)["message"]
        whole = begun.rpartition("</think>")[2] + rest["content"]
        jsonschema.validate(json.loads(whole), PARAMETERS)


@pytest.mark.parametrize(
    ("begun", "fields", "cause"),
    [
        (
            '{"bird": "',
            {"structured_outputs": {"json": PARAMETERS}},
            "does not begin as the format",
        ),
        ('<tool_call>\n{"name', {"tools": TOOLS, "tool_choice": "required"}, "cannot be continued"),
    ],
)
def test_a_beginning_that_cannot_be_continued_is_refused(tmp_path, begun, fields, cause):
    messages = [*ask("Hi"), {"role": "assistant", "content": begun}]
    with pytest.raises((UserError, ApiError), match=cause):
        answer_at_random(
            make_model(tmp_path),
            tmp_path,
            None,
            messages=messages,
            continue_final_message=True,
            **fields,
        )


@pytest.mark.parametrize(
    "unenforceable",
    [
        {"pattern": "^(?!x)[a-z]+$"},
        {"pattern": r"\bword"},
        {"$ref": "https://example.invalid/city"},
        {"$ref": "#/$defs/missing"},
        {"$ref": "#no-anchor"},
        {"$ref": "#/components/odd"},
        {"type": "str"},
        {"required": True},
        {"type": "integer", "minimum": 1e30},
        {"patternProperties": {"(?=a)": {}}},
    ],
    ids=str,
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(tmp_path, unenforceable):
    model, code = make_model(tmp_path), {"type": "string", "pattern": "^[0-9]{3}$"}
    properties = {"code": code, "extra": {"anyOf": [{"items": unenforceable}]}}
    parameters = {"properties": properties, "required": ["code"], "additionalProperties": False}
    parameters["components"] = {"odd": {"pattern": "(?=a)"}}

    def call(strict):
        tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
        job = plan(model, ChatBody, messages=ask("Hi"), tools=tools, tool_choice="required")
        return GrammarCompiler(source_of(tmp_path), 257).compile(
            job.prompts[0].request.rules.grammar
        )

    for digits, is_allowed in [("123", True), ("abc", False)]:
        text = f'<tool_call>\n{{"name": "f", "arguments": {{"code": "{digits}"}}}}'
        tokens = model.tokenizer.encode(text)
        assert (call(strict=False).count_allowed(tokens) == len(tokens)) == is_allowed
    with pytest.raises(UserError, match="cannot be used"):
        call(strict=True)


@pytest.mark.parametrize("count", [600, 2000])
def test_a_wide_object_can_be_followed_to_its_end(tmp_path, count):
    model, schema = make_model(tmp_path), {"properties": {f"p{n}": {} for n in range(count)}}
    job = plan(model, ChatBody, messages=ask("Hi"), structured_outputs={"json": schema})
    grammar = GrammarCompiler(source_of(tmp_path), 257).compile(
        job.prompts[0].request.rules.grammar
    )
    for token in [*model.tokenizer.encode('{"p0": 1, "p1": "a", "p599": 2}'), 0]:
        assert not grammar.forbidden_tokens()[token]
        grammar.advance(token)


def test_required_properties_part_a_wide_object(tmp_path):
    schema = {"properties": {f"p{n}": {} for n in range(3000)}, "required": ["p1500"]}
    job = plan(
        make_model(tmp_path), ChatBody, messages=ask("Hi"), structured_outputs={"json": schema}
    )
    assert "p2999" in job.prompts[0].request.rules.grammar


def test_a_wider_one_is_refused_by_the_gateway(tmp_path):
    half = {"properties": {f"p{n}": {} for n in range(1001)}}
    wide = {"items": {"anyOf": [half, {"$ref": "#/$defs/half"}]}, "$defs": {"half": half}}
    tools = [{"function": {"name": "f", "parameters": wide}}]
    for fields in [
        {"structured_outputs": {"json": wide}},
        {"tools": tools, "tool_choice": "required"},
    ]:
        with pytest.raises(UserError, match=r"2002 optional properties in a row.* takes 2000"):
            plan(make_model(tmp_path), ChatBody, messages=ask("Hi"), **fields)


def test_an_unknown_format_is_refused_until_it_is_named(tmp_path):
    model = make_model(tmp_path, template="{{ tools }}[TOOL_CALLS]")
    with pytest.raises(UserError, match="--tool-call-parser"):
        plan(model, ChatBody, messages=ask("Hi"), tools=TOOLS)
    named = ServedModel(source_of(tmp_path), TextSettings(tool_call_parser="llama3_json"))
    job = plan(named, ChatBody, messages=ask("Hi"), tools=TOOLS)
    tokens = [*named.tokenizer.encode('{"name": "time", "parameters": {}}'), 0]
    assert complete(named, job, tokens, lambda: 3)[-1].finish_reason == "tool_calls"


def test_a_tag_within_a_begun_answer_is_text(tmp_path):
    begun = {"role": "assistant", "content": '{"a": "<think> or </think>", "b": "<think>'}
    fields = {"continue_final_message": True, "response_format": {"type": "json_object"}}
    job = plan(make_model(tmp_path), ChatBody, messages=[*ask("Hi"), begun], **fields)
    assert job.prompts[0].request.rules.grammar_prefix == begun["content"]


def test_a_template_that_lists_tools_but_drops_calls_is_still_shown_them(tmp_path):
    template = (
        '{{ tools }}<tool_call>{"name": ...{% for m in messages %}[{{ m.content }}]{% endfor %}'
    )
    model, call = make_model(tmp_path, template=template), {"function": {"name": "time"}}
    messages = [*ask("Hi"), {"role": "assistant", "tool_calls": [call]}]
    prompt = plan(model, ChatBody, messages=messages, tools=TOOLS).prompts[0].request.prompt
    written = '[<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>]'
    assert model.tokenizer.codec.decode(prompt).endswith(written)
