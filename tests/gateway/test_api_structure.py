"""Structured output, tools and reasoning over HTTP, each while drafts are accepted."""

import json
import re
from functools import reduce
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from support.processes import CHAT, TEXT, ask, serving

MESSAGES = ask("Describe the weather in Paris as JSON.")


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "London"]
    temperature_in_celsius: int = pydantic.Field(ge=-40, le=50)
    is_raining_at_the_moment: bool


TOOL = openai.pydantic_function_tool(Weather, name="report")
SCHEMA = TOOL["function"]["parameters"]


@pytest.fixture(scope="module")
def server(drafting_server):
    return drafting_server


def answer(server, **fields):
    (choice,) = server.both_ways(CHAT, **{"messages": MESSAGES, "max_tokens": 90, **fields})[
        "choices"
    ]
    return choice["message"]["content"], choice["finish_reason"]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 1}], ids=str)
def test_a_schema_is_followed_and_its_forced_tokens_are_drafts(server, sampling):
    before, named = server.accepted("grammar"), {"name": "weather", "schema": SCHEMA}
    response_format = {"type": "json_schema", "json_schema": named}
    text, reason = answer(server, response_format=response_format, **sampling)
    jsonschema.validate(json.loads(text), SCHEMA)
    assert reason == "stop"
    assert server.accepted("grammar") - before > 5


def test_a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced(server):
    schema = SCHEMA | {"not": {"required": ["other"]}}
    named = {"name": "weather", "schema": schema, "strict": False}
    text, _ = answer(server, response_format={"type": "json_schema", "json_schema": named})
    jsonschema.validate(json.loads(text), SCHEMA)


def test_a_continued_message_fits_the_format_as_a_whole(server):
    begun = {"role": "assistant", "content": '{"city": "'}
    fields = {"structured_outputs": {"json": SCHEMA}, "continue_final_message": True}
    text, _ = answer(server, messages=[*MESSAGES, begun], **fields)
    jsonschema.validate(json.loads(begun["content"] + text), SCHEMA)


def test_a_json_object_is_one(server):
    question = ask('Repeat this: {"city": "Paris", "sky": "clear"}')
    text, _ = answer(server, messages=question, response_format={"type": "json_object"})
    assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"It is \d\d?/10 (sunny|cloudy) today\."}, r"It is \d\d?/10 \w+ today\."),
        ({"choice": ['It is "quite" warm', "It is très cold"]}, 'It is ("quite" warm|très cold)'),
        ({"grammar": 'root ::= "The sky is " ("red" | "blue") "!"'}, "The sky is (red|blue)!"),
        ({"grammar": 'start: "The sum is " N "+" N\nN: /[0-9]/'}, r"The sum is \d\+\d"),
        ({"json": json.dumps({"const": {"a": [1, 2]}})}, r'\{"a": \[1, 2\]\}'),
    ],
    ids=str,
)
def test_structured_outputs_are_followed(server, structure, pattern):
    assert re.fullmatch(pattern, answer(server, structured_outputs=structure)[0])
    reply = server.post(TEXT, prompt="Well:", max_tokens=40, structured_outputs=structure)
    assert re.fullmatch(pattern, reply["choices"][0]["text"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json": "{"}, "structured_outputs.json"),
        ({"json": reduce(lambda inner, _: {"items": inner}, range(70), {})}, "deeper than 64"),
        ({"json": {"description": "a" * 300_000}}, "longer than 262144"),
        ({"regex": "(a"}, "cannot be used"),
        ({"grammar": "root ::= ("}, "neither Lark nor GBNF"),
        ({"grammar": 'root ::= "a"\n' * 1001}, "more than 1000 rules"),
        ({"grammar": "start: missing"}, "missing"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_structure_is_refused_with_its_cause(server, fields, named):
    body = {"messages": MESSAGES, "structured_outputs": fields, "stream": True, "n": 2}
    response = server.http.post(CHAT, json=body)
    assert (response.status_code, named in response.text) == (400, True), response.text


def test_the_openai_client_parses_a_format_and_streams_a_call(server):
    settings = {"model": server.model, "messages": MESSAGES, "temperature": 0, "max_tokens": 120}
    completions = server.client.chat.completions
    message = completions.parse(**settings, response_format=Weather).choices[0].message
    assert message.parsed.city == "Paris"
    with completions.stream(
        model=server.model,
        messages=[*MESSAGES, message, *MESSAGES],
        n=5,
        seed=1,
        max_tokens=3,
        logprobs=True,
    ) as stream:
        final = stream.until_done().current_completion_snapshot
    assert [(one.index, len(one.logprobs.content)) for one in final.choices] == [
        (i, 3) for i in range(5)
    ]

    forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
    (whole,) = server.both_ways(CHAT, **settings, **forced)["choices"]
    with completions.stream(**settings, **forced) as stream:
        deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert len(deltas) > 1
    assert call.function.arguments == whole["message"]["tool_calls"][0]["function"]["arguments"]
    assert isinstance(call.function.parsed_arguments, Weather)
    assert streamed.finish_reason == whole["finish_reason"] == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees in Paris."}
    settings |= {"messages": [*MESSAGES, streamed.message, result], "max_tokens": 20}
    (final,) = completions.create(**settings, tools=[TOOL], tool_choice="none").choices
    assert final.message.content
    assert not final.message.tool_calls


def test_a_model_that_chooses_its_own_calls_has_them_parsed(server):
    call = '<tool_call>\n{"name": "time", "arguments": {"city": "Paris"}}\n</tool_call>'
    start = f"{call}\n" * 4  # a model this small calls nothing unless it can copy
    messages = [*ask("What time is it?"), {"role": "assistant", "content": start}]
    fields = {"messages": messages, "continue_final_message": True, "max_tokens": 60}
    fields |= {"tools": [{"function": {"name": "time"}}], "min_tokens": 60}
    (choice,) = server.both_ways(CHAT, **fields)["choices"]
    first, second, *_ = choice["message"]["tool_calls"]
    assert first["function"] == {"name": "time", "arguments": '{"city": "Paris"}'}
    assert first["id"] != second["id"]
    (choice,) = server.both_ways(CHAT, **fields, parallel_tool_calls=False)["choices"]
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "tool_calls")


def test_a_models_name_template_defaults_and_reasoning(smollm, tmp_path, server):
    folder, template = tmp_path / "model", tmp_path / "template.jinja"
    folder.mkdir()
    for file in smollm.iterdir():
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    defaults = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.05, "max_new_tokens": 24}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}{{ ending }}")
    flags = [
        "--chat-template",
        template,
        "--served-model-name=one",
        "--served-model-name=two",
        "--drafter=bundled",
    ]

    with serving(folder, *flags, "--num-speculative-tokens=4", "--drafter-in-process") as named:
        assert [model.id for model in named.client.models.list()] == ["one", "two"]
        assert named.http.post(TEXT, json={"prompt": "a", "model": str(folder)}).status_code == 404
        reply = named.post(TEXT, model="two", prompt="Once upon a time", seed=3)
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
        explicit = server.post(TEXT, prompt="Once upon a time", seed=3, **defaults)
        assert (reply["model"], reply["choices"]) == ("two", explicit["choices"])

        fields = {"messages": ask("<think>Add them up.</think>It is 5.\n" * 4), "max_tokens": 12}
        fields["repetition_penalty"] = 1
        for ending in ("", "<think>"):
            fields["chat_template_kwargs"] = {"ending": ending}
            message = named.both_ways(CHAT, **fields)["choices"][0]["message"]
            assert message["reasoning"] == "Add them up."
            assert message["content"].startswith("It")
            deltas = [chunk["choices"][0]["delta"] for chunk in named.chunks(CHAT, **fields)]
            for key in ("reasoning", "content"):
                assert "".join(delta.get(key, "") for delta in deltas) == message[key]
