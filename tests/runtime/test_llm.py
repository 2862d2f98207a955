"""The Python API, against the server."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from paradraft import LLM, SamplingParams, StructuredOutputsParams, UserError
from support.processes import CHAT, TEXT, ask, wait_until

QUESTION = "A farm has 12 cows and 3 times as many hens. How many animals are there?"
BEGUN = f"Question: {QUESTION}\nAnswer: The farm has"
GREEDY = SamplingParams(temperature=0, max_tokens=30)


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(num_speculative_tokens=4) as opened:
        yield opened


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "seed": 5, "n": 2, "presence_penalty": 0.5},
        {"temperature": 0, "stop": ["animals"], "logit_bias": {504: 3}},
    ],
)
def test_it_gives_the_servers_tokens(llm, server, fields):
    params, body = (
        SamplingParams(max_tokens=30, **fields),
        {"max_tokens": 30, "return_token_ids": True},
    )
    for (ours,), theirs in [
        (
            llm.chat(ask(QUESTION), params),
            server.post(CHAT, messages=ask(QUESTION), **body | fields),
        ),
        (llm.generate(BEGUN, params), server.post(TEXT, prompt=BEGUN, **body | fields)),
    ]:
        assert [(one.token_ids, one.text, one.finish_reason) for one in ours.outputs] == [
            (
                one["token_ids"],
                one.get("message", {}).get("content", one.get("text")),
                one["finish_reason"],
            )
            for one in theirs["choices"]
        ]
        assert ours.speculation.num_accepted_draft_tokens > 0


def test_logprobs_are_the_servers(llm, server):
    (ours,) = llm.generate(BEGUN, SamplingParams(temperature=0, logprobs=2, prompt_logprobs=1))
    (theirs,) = server.post(TEXT, prompt=BEGUN, temperature=0, logprobs=2, prompt_logprobs=1)[
        "choices"
    ]
    assert ours.outputs[0].cumulative_logprob == pytest.approx(
        sum(theirs["logprobs"]["token_logprobs"])
    )
    assert {len(row) for row in ours.outputs[0].logprobs} == {2}
    assert [
        {str(token): one.rank for token, one in row.items()} for row in ours.prompt_logprobs[1:]
    ] == [
        {token: one["rank"] for token, one in row.items()} for row in theirs["prompt_logprobs"][1:]
    ]


def test_a_stream_is_the_same_answer_and_leaving_it_stops_the_work(llm):
    pieces = list(llm.stream(ask(QUESTION), GREEDY))
    (whole,) = llm.chat(ask(QUESTION), GREEDY, use_tqdm=False)[0].outputs
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.finish_reason for piece in pieces[-2:]] == [None, whole.finish_reason]
    assert (
        sum(piece.speculation.num_accepted_draft_tokens for piece in pieces) == 30 - len(pieces) > 0
    )
    for _ in llm.stream("Once", SamplingParams(max_tokens=8000, ignore_eos=True)):
        break
    wait_until(lambda: not llm._model._thread.engine.num_unfinished, seconds=10)


def test_answers_take_a_structure_or_call_a_tool(llm):
    schema = {
        "properties": {"n": {"enum": [7, 48]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    params = SamplingParams(
        temperature=0, structured_outputs=StructuredOutputsParams(json=schema | {"type": "object"})
    )
    assert json.loads(llm.chat(ask(QUESTION), params)[0].outputs[0].text)["n"] in (7, 48)
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
    (result,) = llm.chat(
        ask(QUESTION), GREEDY, tools=tools, tool_choice={"function": {"name": "count"}}
    )
    (call,) = result.outputs[0].tool_calls
    assert (call.name, json.loads(call.arguments)["n"] in (7, 48)) == ("count", True)


def test_more_prompts_than_run_at_once_keep_their_order(tiny_model, capsys):
    prompts, each = (
        [f"{n}" for n in range(1100)],
        [SamplingParams(temperature=0, max_tokens=1 + n % 3) for n in range(1100)],
    )
    with LLM(tiny_model) as llm:
        results = llm.generate(prompts, each)
        assert "1100/1100" in capsys.readouterr().err
        assert [result.prompt for result in results] == prompts
        tokens = results[701].prompt_token_ids
        for same in (tokens, {"prompt_token_ids": tokens}, [{"prompt": "701"}]):
            assert (
                llm.generate(same, each[701])[0].outputs[0].token_ids
                == results[701].outputs[0].token_ids
            )
        assert llm.generate([]) == []


def test_threads_and_a_running_event_loop_can_share_it(llm):
    async def in_a_notebook():
        return llm.generate(BEGUN, GREEDY)[0].outputs[0].text

    with ThreadPoolExecutor() as pool:
        texts = set(pool.map(lambda _: asyncio.run(in_a_notebook()), range(3)))
    assert texts == {llm.generate(BEGUN, GREEDY)[0].outputs[0].text}


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda llm: llm.generate(["a", ""]), "Prompt 1: The prompt is empty"),
        (lambda llm: llm.generate("a " * 9000), "context length"),
        (lambda llm: llm.generate(["a"], [GREEDY, GREEDY]), "1 prompts, but 2"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {}}), "A prompt is a text"),
        (lambda llm: llm.generate("\ud800"), "surrogate"),
        (lambda llm: llm.generate("a", {"temperature": 0}), "not a SamplingParams"),
        (lambda llm: llm.chat("Hello"), "a list of messages"),
        (lambda llm: llm.chat([{"role": "boss", "content": "a"}]), "messages.0.role"),
        (lambda llm: llm.chat(ask("a"), chat_template="b"), "'chat_template' is not supported"),
        (lambda llm: llm.stream("a", tools=[]), "for a conversation"),
        (
            lambda llm: llm.generate("a", SamplingParams(structured_outputs={"regex": "("})),
            "cannot be used",
        ),
        (lambda _: LLM(max_model_length=5), "Did you mean max_model_len"),
        (lambda _: LLM(tensor_parallel_size=2), "needs --engine vllm"),
        (lambda _: LLM(drafter="none", num_speculative_tokens=2), "needs a drafter"),
    ],
)
def test_a_mistake_is_named(llm, call, named):
    with pytest.raises(UserError, match=named):
        call(llm)


def test_fields_may_be_assigned_and_are_still_checked(llm):
    params = SamplingParams(max_tokens=30)
    params.temperature = 0
    assert (
        llm.generate(BEGUN, params)[0].outputs[0].text
        == llm.generate(BEGUN, GREEDY)[0].outputs[0].text
    )
    params.max_tokens = -1
    with pytest.raises(ValueError, match="max_tokens"):
        llm.generate(BEGUN, params)


def test_many_threads_wait_for_room(tiny_model):
    params = SamplingParams(max_tokens=4, n=100)
    with LLM(tiny_model, max_num_seqs=8) as llm, ThreadPoolExecutor(6) as pool:
        runs = pool.map(lambda _: llm.generate(["a"] * 3, params, use_tqdm=False), range(6))
        assert sum(len(result.outputs) for run in runs for result in run) == 1800


def test_a_setting_that_is_not_honoured_is_refused():
    with pytest.raises(ValueError, match="best_of"):
        SamplingParams(best_of=2)


@pytest.mark.parametrize("is_closed", [True, False])
def test_closing_or_dropping_it_frees_the_model_and_its_threads(tiny_model, is_closed):
    before, llm = set(threading.enumerate()), LLM(tiny_model)
    llm.generate("a")
    model = weakref.ref(llm._model._thread.engine.model)
    if is_closed:
        llm.close()
        with pytest.raises(UserError, match="closed"):
            llm.generate("a")
    else:
        del llm
    wait_until(lambda: gc.collect() is None or model() is None, seconds=10)
    wait_until(
        lambda: all("tqdm" in repr(type(t)) for t in set(threading.enumerate()) - before), 10
    )


def test_importing_loads_no_torch_and_a_program_ends_in_mid_stream(tiny_model):
    program = f"""
import sys
from paradraft import SamplingParams
assert "torch" not in sys.modules
from paradraft import LLM
stream = LLM({str(tiny_model)!r}).stream("a", SamplingParams(max_tokens=500, ignore_eos=True))
print(len(next(stream).token_ids), "fastapi" in sys.modules, "ray" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "1 False False\n", "")
