"""An agent's turns on the real model: drafts, the prefix cache, formats and budgets."""

import json

import pytest

from paradraft import LLM, SamplingParams
from support.processes import CHAT, MESSAGES, RESPONSES, ask, num_accepted

QUESTION = "A farm has 12 cows and 3 times as many hens. How many animals are there? " * 4
SCHEMA = {"properties": {"count": {"type": "integer"}}, "required": ["count"], "type": "object"}
SCHEMA["additionalProperties"] = False
USUAL = {"temperature": 0, "max_tokens": 40, "return_metrics": True}


def text_of(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"]["content"]
    return (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]


@pytest.mark.parametrize(
    ("path", "field", "cached"),
    [
        (RESPONSES, "input", lambda usage: usage["input_tokens_details"]["cached_tokens"]),
        (MESSAGES, "messages", lambda usage: usage["cache_read_input_tokens"]),
    ],
)
def test_each_dialect_speculates_and_finds_its_last_turn(drafting_server, path, field, cached):
    def post(messages):
        return drafting_server.post(path, **{field: messages}, **USUAL, cache_salt=path)

    plain = drafting_server.post(CHAT, messages=ask(QUESTION), **USUAL, speculation=False)
    first = post(ask(QUESTION))
    assert text_of(first) == text_of(plain)
    assert num_accepted(first) > cached(first["usage"]) == 0
    second = post([*ask(QUESTION), {"role": "assistant", "content": text_of(first)}, *ask("Why?")])
    assert cached(second["usage"]) > plain["usage"]["total_tokens"] - 33


def test_each_dialect_keeps_to_a_schema(drafting_server):
    form = {"type": "json_schema", "name": "n", "schema": SCHEMA}
    replies = [
        drafting_server.post(RESPONSES, input=QUESTION, text={"format": form}, **USUAL),
        drafting_server.post(
            MESSAGES, messages=ask(QUESTION), output_config={"format": form}, **USUAL
        ),
    ]
    assert [[*json.loads(text_of(reply))] for reply in replies] == [["count"]] * 2


def test_a_call_that_the_model_chooses_has_its_markup_drafted(drafting_server):
    """The model is too small to call a tool, unless it only has to go on doing so."""
    tools = [{"function": {"name": "count_animals", "parameters": SCHEMA}}]
    example = '<tool_call>\n{"name": "count_animals", "arguments": {"count": 48}}\n</tool_call>\n'
    messages = [*ask("Go on."), {"role": "assistant", "content": example * 3}]
    before = drafting_server.accepted("markup")
    reply = drafting_server.both_ways(
        CHAT, messages=messages, tools=tools, continue_final_message=True
    )
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "count_animals"
    assert drafting_server.accepted("markup") > before


@pytest.mark.parametrize("structure", [None, {"json": SCHEMA}])
def test_a_budget_gives_the_same_text_with_drafts_or_without(smollm, tmp_path, structure):
    template = tmp_path / "thinking.jinja"
    template.write_text(
        "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n<think>"
    )
    fields = {"temperature": 0, "max_tokens": 40, "logprobs": 1, "structured_outputs": structure}
    with LLM(str(smollm), chat_template=str(template), num_speculative_tokens=4) as llm:
        plain, fast, none = (
            llm.chat(ask(QUESTION), SamplingParams(**fields, **own), use_tqdm=False)[0].outputs[0]
            for own in (
                {"thinking_token_budget": 14, "speculation": False},
                {"thinking_token_budget": 14},
                {"thinking_token_budget": 0},
            )
        )
    assert (fast.reasoning, fast.text, fast.logprobs) == (
        plain.reasoning,
        plain.text,
        plain.logprobs,
    )
    assert 10 < len(fast.reasoning) < 80
    assert len(fast.logprobs) == len(fast.token_ids) <= 40
    assert fast.speculation.num_accepted_draft_tokens > 0
    assert (none.reasoning, bool(none.text)) == ("", True)
    assert not structure or "count" in json.loads(fast.text)
