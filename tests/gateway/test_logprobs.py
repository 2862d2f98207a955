"""Logprobs through the API, while drafts are being accepted."""

import pytest
import torch
from tokenizers import Tokenizer as Codec
from tokenizers import decoders, models
from transformers import AutoTokenizer

from paradraft.core.settings.engine import DEFAULT_MODEL
from paradraft.text.tokenizer import Tokenizer
from support.models import load_reference, source_of

QUESTION = "Mia has 14 pencils and buys 6 more. How many pencils does she have now?"
ASKED = {"logprobs": True, "top_logprobs": 3}


def test_they_are_those_of_transformers_before_temperature(server, smollm):
    before, as_ids = server.accepted(), {"return_tokens_as_token_ids": True}
    reply = server.chat(QUESTION, temperature=0.5, top_p=0.9, seed=1, extra=as_ids, **ASKED)
    assert server.accepted() > before
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens

    tokens = [int(entry.token.removeprefix("token_id:")) for entry in entries]
    prompt = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True
    )["input_ids"]
    logits = load_reference(smollm)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    for entry, token, expected in zip(entries, tokens, logits.log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(expected[token].item(), abs=1e-3)
        values, top = expected.topk(3)
        assert [one.token for one in entry.top_logprobs] == [f"token_id:{t}" for t in top.tolist()]
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx(
            values.tolist(), abs=1e-3
        )


def test_streamed_whole_and_plain_replies_have_the_same(server):
    settings = {**ASKED, "stop": server.answer(QUESTION)[40:47]}
    plain = server.chat(QUESTION, speculation=False, **settings)
    entries = plain.choices[0].logprobs.content
    assert len(entries) == plain.usage.completion_tokens
    assert server.chat(QUESTION, **settings).choices == plain.choices
    chunks = server.chat(QUESTION, stream=True, **settings)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


@pytest.mark.parametrize("num_top", [0, 2])
def test_text_completions_have_the_older_shape(server, num_top):
    (choice,) = server.client.completions.create(
        model=DEFAULT_MODEL, prompt="One, two, three,", temperature=0, logprobs=num_top
    ).choices
    scored = choice.logprobs
    assert "".join(scored.tokens) == choice.text
    rows = scored.tokens, scored.token_logprobs, scored.top_logprobs, scored.text_offset
    for token, logprob, top, offset in zip(*rows, strict=True):
        assert choice.text[offset:].startswith(token)
        assert top[token] == logprob == max(top.values())
        assert len(top) == max(1, num_top)


def test_tokens_bytes_join_into_the_text(smollm, tmp_path):
    text = "Naïve 猫 🙂\n\tend<|im_end|>"
    tokenizer = Tokenizer(source_of(smollm))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()
    assert tokenizer.token_bytes(10**6) == b""

    pieces = Codec(models.BPE({"▁é": 0, "<0xE7>": 1}, [], byte_fallback=True))
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    pieces.save(str(tmp_path / "tokenizer.json"))
    assert [*map(Tokenizer(source_of(tmp_path)).token_bytes, (0, 1))] == [" é".encode(), b"\xe7"]
