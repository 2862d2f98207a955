"""The Responses and Messages APIs, against a scripted model."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from paradraft.core.errors import UserError
from paradraft.gateway.dialects.responses import store
from support.models import save_byte_tokenizer, save_tiny_model
from support.processes import CHAT, MESSAGES, RESPONSES, ask
from support.scripted import serving_a_script
from support.templates import TEMPLATES

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells it", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}, {"type": "web_search"}],
    MESSAGES: [{"name": "weather", "description": "Tells it", "input_schema": SCHEMA}],
}
HI = {CHAT: {"messages": ask("Hi")}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": ask("Hi")}}
each_dialect = pytest.mark.parametrize("path", HI)


def call(name="weather", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CALLING = f"<think>Hm.</think>Wait.{call(city='Oslo')}\n{call(city='Rome')}Then."


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = save_tiny_model(folder / "model", "qwen3", max_position_embeddings=4096)
    save_byte_tokenizer(model, TEMPLATES["hermes"])
    with serving_a_script(model, folder, "--api-key=key", "--api-key=other") as server:
        server.http.headers["x-api-key"] = "key"
        yield server


@pytest.fixture
def server(running):
    running.script.set(("Snow", "It snows."), ("Tells it", CALLING), ("", "Hello there"))
    return running


def events_of(server, path, **body):
    response = server.http.post(path, json={**body, "stream": True})
    frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def stages(events, name=lambda event: event["type"]):
    names = list(map(name, events))
    return [one for one, before in zip(names, [None, *names], strict=False) if one != before]


def test_a_conversation_has_the_same_tokens_in_every_dialect(server):
    chat = [{"role": "system", "content": "Be brief"}, *ask("Hi")]
    said = server.post(CHAT, messages=chat, tools=TOOLS[CHAT])["choices"][0]["message"]
    assert said["reasoning"] == said["reasoning_content"] == "Hm."
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "Snow"} for c in said["tool_calls"]
    ]
    server.post(CHAT, messages=[*chat, said, *results], tools=TOOLS[CHAT])

    fields = {"instructions": "Be brief", "tools": TOOLS[RESPONSES]}
    first = server.post(RESPONSES, input="Hi", **fields)
    ids = [item["call_id"] for item in first["output"] if "call_id" in item]
    results = [{"type": "function_call_output", "call_id": one, "output": "Snow"} for one in ids]
    server.post(RESPONSES, input=[*ask("Hi"), *first["output"], *results], **fields)
    server.post(RESPONSES, input=results, previous_response_id=first["id"], **fields)

    system = ["x-anthropic-billing-header: cch=1f3;", "Be brief"]
    fields = {"system": [{"type": "text", "text": t} for t in system], "tools": TOOLS[MESSAGES]}
    blocks = server.post(MESSAGES, messages=ask("Hi"), **fields)["content"]
    ids = [block["id"] for block in blocks if "id" in block]
    results = [{"type": "tool_result", "tool_use_id": one, "content": "Snow"} for one in ids]
    fields["messages"] = [*ask("Hi"), {"role": "assistant", "content": blocks}, *ask(results)]
    usage = server.post(MESSAGES, **fields)["usage"]
    assert server.post(f"{MESSAGES}/count_tokens", **fields) == {
        "input_tokens": usage["input_tokens"]
    }

    prompts = [request["prompt"] for request in server.script.requests]
    assert prompts == [prompts[turn] for turn in (0, 1, 0, 1, 1, 0, 1)]
    assert all(text in prompts[1] for text in ("Be brief", "Hm.", "Wait.Then.", "Rome", "Snow"))
    assert len({request["cache_salt"] for request in server.script.requests}) == 1


def test_a_responses_events_come_in_order_and_add_up_to_it(server):
    events = events_of(server, RESPONSES, input="Hi", tools=TOOLS[RESPONSES])
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    def item(stream, has_part=True):
        inner = [f"{stream}.delta", f"{stream}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    text, calls = item("output_text"), 2 * item("function_call_arguments", False)
    expected = [
        "created",
        "in_progress",
        *item("reasoning_text"),
        *text,
        *calls,
        *text,
        "completed",
    ]
    assert stages(events) == [f"response.{name}" for name in expected]
    response = Response.model_validate(events[-1]["response"])
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == events[-1]["response"][
        "output"
    ]
    assert response.output_text == "Wait.Then."
    assert (
        "".join(e["delta"] for e in events if e.get("output_index") == 3 and "delta" in e)
        == response.output[3].arguments
        == '{"city": "Rome"}'
    )
    assert response.usage.output_tokens_details.reasoning_tokens == len("Hm.</think>")


def test_a_messages_events_come_in_order_and_add_up_to_it(server):
    events = events_of(server, MESSAGES, messages=ask("Hi"), tools=TOOLS[MESSAGES])

    def block(*deltas):
        return ["content_block_start", *deltas, "content_block_stop"]

    assert stages(events, lambda event: event.get("delta", {}).get("type", event["type"])) == [
        *("message_start", *block("thinking_delta", "signature_delta"), *block("text_delta")),
        *(*block("input_json_delta") * 2, *block("text_delta"), "message_delta", "message_stop"),
    ]
    parts = [e["delta"]["partial_json"] for e in events if e.get("index") == 2 and "delta" in e]
    whole = server.post(MESSAGES, messages=ask("Hi"), tools=TOOLS[MESSAGES])
    assert json.loads("".join(parts)) == whole["content"][2]["input"] == {"city": "Oslo"}
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"] == "tool_use"
    assert events[-2]["usage"] == whole["usage"]


def test_how_an_answer_ends(server):
    stopped = server.post(MESSAGES, **HI[MESSAGES], stop_sequences=["x", " th"])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", " th")
    assert stopped["content"] == [{"type": "text", "text": "Hello"}]
    assert server.post(MESSAGES, **HI[MESSAGES])["stop_reason"] == "end_turn"

    limit = CALLING.index("Oslo") + 2
    cut = server.post(MESSAGES, **HI[MESSAGES], tools=TOOLS[MESSAGES], max_tokens=limit)
    assert (cut["stop_reason"], cut["content"][-1]["input"]) == ("max_tokens", {})
    last = events_of(
        server, RESPONSES, input="Hi", tools=TOOLS[RESPONSES], max_output_tokens=limit
    )[-1]
    assert (last["type"], last["response"]["output"][-1]["status"]) == (
        "response.incomplete",
        "incomplete",
    )


def test_an_assistants_last_message_is_continued(server):
    server.post(MESSAGES, messages=[*ask("Hi"), {"role": "assistant", "content": "Well,"}])
    assert server.script.requests[0]["prompt"].endswith("[assistant]Well,")


def test_custom_tools_and_namespaces(server):
    server.script.set(("", call("files__patch", input='a "b"\n')))
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /a.*/"}
    tool = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [tool]}]
    events = events_of(server, RESPONSES, input="Hi", tools=tools)
    (item,) = Response.model_validate(events[-1]["response"]).output
    assert (item.type, item.namespace, item.name) == ("custom_tool_call", "files", "patch")
    assert [item.input] == [event["delta"] for event in events if "delta" in event] == ['a "b"\n']
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    server.post(RESPONSES, input=[*ask("Hi"), item.model_dump(), result], tools=tools)
    prompt = server.script.requests[-1]["prompt"]
    assert "start: /a.*/" in prompt
    assert call("files__patch", input='a "b"\n') in prompt


def test_a_stored_response_belongs_to_its_key(server):
    def go_on(first, key):
        client = server.client.with_options(api_key=key)
        return client.responses.create(model="", input="More", previous_response_id=first["id"])

    first = server.post(RESPONSES, input="A secret", instructions="Only now")
    assert go_on(first, "key").output_text == "Hello there"
    assert "A secret" in (prompt := server.script.requests[-1]["prompt"])
    assert "Only now" not in prompt
    for earlier, key in [(first, "other"), (server.post(RESPONSES, input="A", store=False), "key")]:
        with pytest.raises(openai.BadRequestError, match="not stored here"):
            go_on(earlier, key)


@pytest.mark.parametrize(("limit", "value"), [("MAX_RESPONSES", 2), ("MAX_BYTES", 80)])
def test_the_store_forgets_what_has_gone_unused_longest(monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    kept = store.ResponseStore()
    for name in "abc":
        kept.keep("key", name, ask(name))
        assert kept.find("key", "a") == ask("a")
    assert kept.find("key", "c") == ask("c")
    with pytest.raises(UserError, match="not stored"):
        kept.find("key", "b")


@each_dialect
def test_store_false_and_the_user_reach_the_verifier(server, path):
    user = {"metadata": {"user_id": "ada"}} if path == MESSAGES else {"user": "ada"}
    server.post(CHAT, **HI[CHAT], user="ada", store=True)
    server.post(path, **HI[path], **user, store=False)
    server.post(path, **HI[path])
    by_chat, private, nobodys = server.script.requests
    assert [one["recording"] for one in (by_chat, private, nobodys)] == [
        "traffic",
        "none",
        "traffic",
    ]
    assert by_chat["party"] == private["party"] != nobodys["party"]
    assert by_chat["cache_salt"] == private["cache_salt"] != nobodys["cache_salt"]


@each_dialect
def test_what_clients_add_changes_nothing(server, path):
    labels = {"metadata": {"a": "b"}, "keep_alive": "5m", "cache_prompt": True, "stop": ""}
    labels |= {"service_tier": "flex", "stream_options": {"include_usage": True}, "of_2031": [1]}
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    message = {"role": "user", "content": [part], "provider_specific_fields": {}}
    server.post(path, **HI[path], top_k=40, seed=1)
    server.post(
        path, **{next(iter(HI[path])): [message]}, **labels, top_k=40.0, seed=1, max_tokens=32000
    )
    plain, labelled = server.script.requests
    assert plain == labelled
    assert plain["max_tokens"] == 4096 - len("[user]Hi<[assistant]")


def test_malformed_arguments_do_not_pass_for_shorter_ones(server):
    written = '{"input": "print("hi")"}'
    server.script.set(("", f'<tool_call>{{"name": "weather", "arguments": {written}}}</tool_call>'))
    (block,) = server.post(MESSAGES, **HI[MESSAGES], tools=TOOLS[MESSAGES])["content"]
    (item,) = server.post(RESPONSES, input="Hi", tools=[{"type": "custom", "name": "weather"}])[
        "output"
    ]
    assert (block["input"], item["input"]) == ({"invalid_json": written}, written)


@each_dialect
@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"effort": "none"}},
        {"enable_thinking": False},
    ],
)
def test_thinking_is_turned_off_in_any_spelling(server, path, fields):
    server.post(path, **HI[path], **fields)
    assert server.script.requests[0]["prompt"].endswith("<think></think>")


def test_the_model_is_told_of_an_image_in_a_result(server):
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "image", "source": {}}],
    }
    server.post(MESSAGES, messages=ask([result]))
    assert "you cannot see it" in server.script.requests[0]["prompt"]


def test_a_result_may_be_null(server):
    said = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather"}}]}
    result = {"role": "tool", "tool_call_id": "1", "content": None}
    server.post(CHAT, messages=[*ask("Hi"), said, result])
    assert server.script.requests[0]["prompt"].endswith("[tool]<end>[assistant]")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"thinking_token_budget": 4}),
        (RESPONSES, {"thinking_token_budget": 4, "reasoning": {"effort": "high"}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4}}),
    ],
)
def test_reasoning_ends_when_its_budget_is_spent(server, path, fields):
    server.script.set(("</think>", "So."), ("", "<think>One, two, three</think>Late."))
    reply = json.dumps(server.post(path, **HI[path], **fields))
    assert '"One,"' in reply
    assert '"So."' in reply
    assert server.script.requests[1]["prompt"].endswith("<think>One,\n</think>\n\n")


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        (CHAT, ": keep-alive\n"),
        (RESPONSES, "event: response.in_progress"),
        (MESSAGES, "event: ping"),
    ],
)
def test_a_stream_stays_alive_while_its_prompt_is_read(server, path, sign):
    server.script.set(("", "Hello"), delay=2)
    text = server.http.post(path, json=HI[path] | {"stream": True}).text
    assert text.partition("Hello")[0].count(sign) >= 2
    assert "Hello" in text


@pytest.mark.parametrize(
    ("path", "fields", "status", "named"),
    [
        (MESSAGES, {"messages": ask("a" * 5000)}, 400, "prompt is too long"),
        (MESSAGES, {"messages": ask([{"type": "image", "source": {}}])}, 400, "image"),
        (MESSAGES, {"messages": ask([{"type": "tool_use", "id": "1", "name": "f"}])}, 400, "role"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "tools.0"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, 400, "tool_choice"),
        (MESSAGES, {"stop_sequence": ["a"]}, 400, "stop_sequences"),
        (MESSAGES, {"model": "other"}, 404, "does not exist"),
        (RESPONSES, {"input": "a" * 5000}, 400, "context_length_exceeded"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, 400, "item_reference"),
        (RESPONSES, {"input": []}, 400, "empty"),
        (RESPONSES, {"background": True}, 400, "background"),
        (RESPONSES, {"tools": [{"type": "functoin", "name": "f"}]}, 400, "tools.0"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, 400, "schema"),
        (CHAT, {"tools": [{"function": FUNCTION, "strict": True}]}, 400, "strict"),
        (RESPONSES, {"n": 2}, 400, "'n'"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, 400, "response_format"),
    ],
)
def test_a_refusal_names_its_cause_in_the_dialects_shape(server, path, fields, status, named):
    response = server.http.post(path, json=HI[path] | fields)
    assert (response.status_code, named in response.text) == (status, True), response.text
    assert (response.json().get("type") == "error") == (path == MESSAGES)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens"])
def test_the_key_is_needed(server, path):
    response = server.http.post(path, json={}, headers={"x-api-key": "wrong"})
    kind = "invalid_request_error" if path == RESPONSES else "authentication_error"
    assert (response.status_code, response.json()["error"]["type"]) == (401, kind)
