"""Sampling and scoring fields over HTTP, each while drafts are accepted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from support.models import load_reference
from support.processes import CHAT, TEXT, ask, num_accepted, serving, wait_until

MESSAGES = ask("Mia has 14 pencils and buys 6 more. How many pencils does she have now?")
COUNTING = "One, two, three, four. One, two, three, four. One,"


@pytest.fixture(scope="module")
def server(drafting_server):
    return drafting_server


@pytest.fixture(scope="module")
def usual(server):
    return server.both_ways(CHAT, messages=MESSAGES, return_token_ids=True)["choices"][0]


def content(reply):
    return reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    "fields",
    [{"presence_penalty": -2}, {"frequency_penalty": 2}, {"repetition_penalty": 1.15}],
    ids=str,
)
def test_a_penalty_changes_the_text(server, usual, fields):
    reply = server.both_ways(CHAT, messages=MESSAGES, **fields)
    assert content(reply) != usual["message"]["content"]


def test_min_p_cuts_off_unlikely_tokens(server, usual):
    reply = server.both_ways(CHAT, messages=MESSAGES, temperature=2, min_p=1)
    assert content(reply) == usual["message"]["content"]


def test_a_bias_bans_a_token_and_min_tokens_holds_off_the_end(server, usual):
    banned, fields = usual["token_ids"][5], {"messages": MESSAGES, "return_token_ids": True}
    bias = {str(banned): -100, "2": 100}  # 2 ends a turn
    (choice,) = server.both_ways(CHAT, **fields, logit_bias=bias, min_tokens=25)["choices"]
    assert banned not in choice["token_ids"]
    assert (choice["token_ids"].index(2), choice["finish_reason"]) == (25, "stop")


def test_stop_tokens_and_special_tokens_are_shown_only_on_request(server, usual):
    def detokenize(tokens):
        return server.post("/detokenize", tokens=tokens)["prompt"]

    tokens = usual["token_ids"]
    stop = max(tokens[:30], key=tokens.index)
    for is_kept in (False, True):
        fields = {"stop_token_ids": [stop], "include_stop_str_in_output": is_kept}
        reply = server.both_ways(CHAT, messages=MESSAGES, **fields)
        assert content(reply) == detokenize(tokens[: tokens.index(stop) + is_kept])

    fields = {"messages": MESSAGES, "logit_bias": {"1": 100}, "max_tokens": 9}
    assert content(server.both_ways(CHAT, **fields)) == ""
    assert content(server.both_ways(CHAT, **fields, skip_special_tokens=False)) == detokenize(
        [1] * 9
    )


def test_n_choices_differ_repeat_with_their_seed_and_share_the_prompt(server):
    fields = {"messages": MESSAGES, "temperature": 0.9, "seed": 5, "max_tokens": 16}
    reply = server.both_ways(CHAT, **fields, n=3)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert len(set(texts)) == 3
    assert content(server.post(CHAT, **fields)) == texts[0]

    hits = server.metric("vllm:prefix_cache_hits_total")
    extra = {"n": 3, "cache_salt": "n", "stream_options": {"include_usage": True}}
    *chunks, last = server.chunks(CHAT, **fields, **extra)
    assert server.metric("vllm:prefix_cache_hits_total") - hits == 2 * (
        reply["usage"]["prompt_tokens"] - 1
    )
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], reply["usage"]["total_tokens"])
    for index, text in enumerate(texts):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(choice["delta"]["content"] for choice in own) == text
        assert ["role" in choice["delta"] for choice in own] == [True] + [False] * len(own[1:])
        assert [bool(one["finish_reason"]) for one in own] == [False] * len(own[1:]) + [True]


def test_a_batch_gives_each_prompt_its_own_choices(server):
    prompts = [COUNTING, server.post("/tokenize", prompt="a b c d a b c d a")["tokens"]]
    reply = server.both_ways(TEXT, prompt=prompts, n=2, max_tokens=10)
    alone = [server.post(TEXT, prompt=one, temperature=0, max_tokens=10) for one in prompts]
    texts = [one["choices"][0]["text"] for one in alone for _ in range(2)]
    assert [(one["index"], one["text"]) for one in reply["choices"]] == list(enumerate(texts))
    assert reply["usage"]["prompt_tokens"] == sum(one["usage"]["prompt_tokens"] for one in alone)


def test_echo_scores_the_prompt_as_transformers_does(server, smollm):
    fields = {"prompt": "Naïve 🦄. " + COUNTING, "echo": True, "logprobs": 1, "max_tokens": 9}
    (choice,) = server.both_ways(TEXT, **fields, return_token_ids=True)["choices"]
    tokens, scored = choice["prompt_token_ids"] + choice["token_ids"], choice["logprobs"]
    assert choice["text"] == AutoTokenizer.from_pretrained(smollm).decode(tokens)
    logprobs = load_reference(smollm)(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    expected = logprobs[range(len(logprobs)), tokens[1:]].tolist()
    assert scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
    assert scored["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
    for token, offset in zip(scored["tokens"], scored["text_offset"], strict=True):
        assert "\ufffd" in token or choice["text"][offset:].startswith(token)

    chunks = [chunk["choices"][0] for chunk in server.chunks(TEXT, **fields)]
    assert "".join(one["text"] for one in chunks) == choice["text"]
    assert {key: [x for one in chunks for x in one["logprobs"][key]] for key in scored} == scored

    only = server.post(TEXT, **fields | {"prompt": tokens, "max_tokens": 0, "n": 2})
    assert only["usage"]["completion_tokens"] == 0
    for one in only["choices"]:
        assert (one["text"], one["finish_reason"]) == (choice["text"], "length")
        assert one["logprobs"]["token_logprobs"] == scored["token_logprobs"]


def test_prompt_logprobs_have_vllms_shape(server):
    reply = server.both_ways(CHAT, messages=MESSAGES, prompt_logprobs=2, return_token_ids=True)
    tokens, (first, *positions) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert first is None
    for token, entries in zip(tokens[1:], positions, strict=True):
        ranks = {entry["rank"] for entry in entries.values()}
        assert ranks == {1, 2, entries[str(token)]["rank"]}
    as_text = server.post(TEXT, prompt=tokens, prompt_logprobs=2, max_tokens=0)
    assert as_text["choices"][0]["prompt_logprobs"] == reply["prompt_logprobs"]


def test_tokenize_and_the_templates_switches_agree_with_transformers(server, smollm):
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    messages = [*MESSAGES, {"role": "assistant", "content": "She has"}]
    for switches in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        expected = tokenizer.apply_chat_template(messages, return_dict=False, **switches)
        reply = server.post("/tokenize", messages=messages, return_token_strs=True, **switches)
        assert (reply["tokens"], reply["count"]) == (expected, len(expected))
        assert reply["token_strs"] == tokenizer.convert_ids_to_tokens(expected)
    continued = server.both_ways(CHAT, messages=messages, continue_final_message=True)
    assert continued["usage"]["prompt_tokens"] == len(expected)
    assert server.post("/detokenize", tokens=expected)["prompt"] == tokenizer.decode(expected)
    assert "outside the vocabulary" in server.http.post("/detokenize", json={"tokens": [-1]}).text


def test_a_cache_hit_is_counted_and_changes_neither_text_nor_acceptance(server):
    fields = {"messages": MESSAGES * 4, "temperature": 0, "max_tokens": 30, "return_metrics": True}
    fields["store"] = False  # or the first answer would draft the second
    cold, warm, salted = (server.post(CHAT, **fields, cache_salt=salt) for salt in "aab")
    cached = [
        one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in (cold, warm, salted)
    ]
    assert cached == [0, (cold["usage"]["prompt_tokens"] - 1) // 32 * 32, 0]
    assert (warm["choices"], warm["metrics"]) == (cold["choices"], cold["metrics"])
    assert num_accepted(warm) > 5


def test_a_requests_figures_are_what_the_servers_counters_gain(server):
    names = [
        f"vllm:spec_decode_num_{x}_total" for x in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    before = list(map(server.metric, names))
    last = server.chunks(CHAT, messages=MESSAGES, max_tokens=30, return_metrics=True)[-1]
    steps, drafted, accepted = (
        server.metric(n) - old for n, old in zip(names, before, strict=True)
    )
    figures = last["metrics"]["speculative_decoding"]
    assert sum(figures["acceptance_histogram"]) == figures["num_spec_steps"] == steps
    assert figures["draft_acceptance_rate"] == accepted / drafted
    assert figures["mean_acceptance_length"] == 1 + accepted / steps > 1.2


def test_a_seed_of_minus_one_is_none(server):
    fields = {"messages": MESSAGES, "temperature": 1.5, "seed": -1, "max_tokens": 12}
    assert len({str(server.post(CHAT, **fields)["choices"]) for _ in range(3)}) == 3


def test_a_lower_priority_number_is_served_first_and_changes_no_text(smollm):
    order, fields = [], {"prompt": COUNTING, "ignore_eos": True, "temperature": 0}
    with serving("--drafter", "none", "--max-num-seqs", 1) as server, ThreadPoolExecutor() as users:

        def ask_with(priority):
            reply = server.post(TEXT, **fields, priority=priority, max_tokens=30)
            order.append((priority, reply["choices"][0]["text"]))

        with server.http.stream("POST", TEXT, json=fields | {"max_tokens": 8000, "stream": True}):
            asked = users.map(ask_with, [2**40, 3, -5])
            wait_until(lambda: server.metric("vllm:num_requests_waiting") == 3)
        list(asked)
    assert [priority for priority, _ in order] == [-5, 3, 2**40]
    assert len({text for _, text in order}) == 1
