"""Reasoning, content and tool calls, however the text is cut."""

import random

import pytest

from paradraft.text.formats.catalogue import TOOL_FORMATS
from paradraft.text.message import Delta
from paradraft.text.message_parser import MessageParser, OutputFormat

HERMES, LLAMA = TOOL_FORMATS["hermes"], TOOL_FORMATS["llama3_json"]
NAMES = {"get": {}, "get_time": {}}
TAGGED = OutputFormat(may_think=True, tool_format=HERMES, parameters=NAMES)
BARE = OutputFormat(may_think=True, tool_format=LLAMA, parameters=NAMES)
TRICKY = r'{"a": "} </tool_call> \" \\", "b": {"c": []}}'


def tagged(name="get", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parse(parts, expected, is_cut=False):
    parser, message = MessageParser(expected), Delta()
    for part in parts:
        parser.push(part)
        message.extend(parser.take())
    parser.end("", is_cut=is_cut)
    message.extend(parser.take())
    calls = [(call.name, call.arguments) for call in message.calls.values()]
    return message.reasoning, message.content, calls


@pytest.mark.parametrize(
    ("expected", "text", "reasoning", "content", "calls"),
    [
        (TAGGED, " Hi <b> <tool ", "", " Hi <b> <tool ", []),
        (TAGGED, "<think>\nHm.\n</think>\n\n  Yes <think>", "Hm.", "  Yes <think>", []),
        (TAGGED, "</think>\nYes", "", "Yes", []),
        (TAGGED, "<think>cut </thi", "cut </thi", "", []),
        (TAGGED._replace(is_thinking=True), "Hm.</think>Yes", "Hm.", "Yes", []),
        (OutputFormat(), f"<think>a</think>{tagged()}", "", f"<think>a</think>{tagged()}", []),
        (TAGGED, f"<think>{tagged()}</think>No", tagged(), "No", []),
        (TAGGED, f"So:\n{tagged('get', TRICKY)}\nDone", "", "So:Done", [("get", TRICKY)]),
        (
            TAGGED,
            f"{tagged()}\n{tagged('get_time')}\n",
            "",
            "",
            [("get", "{}"), ("get_time", "{}")],
        ),
        (TAGGED._replace(may_call_several=False), tagged() * 2, "", "", [("get", "{}")]),
        (TAGGED, f"a {tagged('unknown')}", "", f"a {tagged('unknown')}", []),
        (TAGGED, "<tool_call>nonsense</tool_call>", "", "<tool_call>nonsense</tool_call>", []),
        (TAGGED, '<tool_call>{"arguments": {"a":1}, "name": "get"}', "", "", [("get", '{"a": 1}')]),
        (TAGGED, tagged("get", r'"{\"a\":1}"'), "", "", [("get", '{"a": 1}')]),
        (TAGGED, '<tool_call>{"name": "get", "arguments": {"a": "b', "", "", [("get", '{"a": "b')]),
        (
            TAGGED,
            '<tool_call>{"name":"get","arguments":{}</tool_call>ok',
            "",
            "ok",
            [("get", "{}")],
        ),
        (
            BARE,
            '<|python_tag|>{"name": "get", "parameters": {"a": 1}}',
            "",
            "",
            [("get", '{"a": 1}')],
        ),
        (BARE, '{"name": "get", "parameters": {}}; {"name": "get"}', "", "", [("get", "{}")] * 2),
        (BARE, '{"type": "function", "name": "get", "parameters": {}}', "", "", [("get", "{}")]),
        (BARE, ' {"name": "Ada", "age": 36}', "", ' {"name": "Ada", "age": 36}', []),
        (TAGGED, tagged("get", '{"a": "b\nc"}'), "", "", [("get", '{"a": "b\\nc"}')]),
        (TAGGED, tagged("get", '{"a": "f"x<1"."}'), "", "", [("get", '{"a": "f"x<1"."}')]),
        (BARE, '{"name": "get", "age": 36}', "", '{"name": "get", "age": 36}', []),
        (BARE, 'Use {"name": "get"}', "", 'Use {"name": "get"}', []),
    ],
)
def test_a_message_is_read(expected, text, reasoning, content, calls):
    assert parse([text], expected) == parse(text, expected) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        (TAGGED, f"<think>Hm.</think>{tagged('get', '{}')}\n{tagged('get_time')}"),
        (
            BARE,
            "<|python_tag|>" + 2 * '{"name": "get", "parameters": {}}; ',
        ),
    ],
)
@pytest.mark.parametrize("must_call", [False, True])
def test_wherever_calls_are_cut_no_markup_is_left_over(expected, text, must_call):
    for end in range(len(text)):
        reasoning, content, _ = parse(text[:end], expected._replace(must_call=must_call), True)
        assert reasoning in ("", "H", "Hm", "Hm.", "Hm.<")
        assert content in (("",) if must_call else ("", "<")), text[:end]


@pytest.mark.parametrize("text", [" ", "a <", "a \n", '{"name": "Ada", "ag', '{"na', "<b"])
@pytest.mark.parametrize("expected", [TAGGED, BARE])
def test_other_text_that_is_cut_stays_whole(expected, text):
    assert parse(text, expected, is_cut=True) == ("", text, [])


def test_arguments_are_passed_on_before_their_call_ends():
    parser = MessageParser(TAGGED)
    parser.push('<tool_call>\n{"name": "get", "arguments": {"text": "Once upon')
    assert parser.take().calls[0].arguments == '{"text": "Once upon'


FRAGMENTS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "<", "</", "<tool"],
    *['{"name": "get", "arguments": ', '{"name": "get"}', '"name"', "{", "}", '"', "\\", ":", ";"],
    *[" ", "\n", "word", "é", TRICKY, tagged(), tagged("get_time", TRICKY)],
]


@pytest.mark.parametrize("expected", [TAGGED, BARE])
def test_the_result_does_not_depend_on_how_the_text_is_cut(expected):
    rng, num_with_calls = random.Random(0), 0
    for _ in range(1500):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randint(1, 12)))
        settings = expected._replace(
            is_thinking=rng.random() < 0.1, may_call_several=rng.random() < 0.8
        )
        cuts = [0, *sorted(rng.choices(range(len(text)), k=rng.randint(1, 20))), len(text)]
        whole = parse([text], settings)
        assert parse(map(text.__getitem__, map(slice, cuts, cuts[1:])), settings) == whole
        assert parse(text, settings) == whole
        num_with_calls += bool(whole[2])
        if not any(mark in text for mark in ["think>", "<|"]) and not whole[2]:
            assert whole[0] + whole[1] == (text.lstrip("\n") if settings.is_thinking else text)
    assert num_with_calls > 50
