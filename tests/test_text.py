"""Between text and tokens: chat templates, streaming text and stop strings."""

import asyncio
import random

import pytest
from tokenizers import Tokenizer as Codec
from tokenizers import decoders, models
from transformers import AutoTokenizer

from paradraft.errors import UserError
from paradraft.gateway.completion import complete
from paradraft.gateway.text_stream import Detokenizer
from paradraft.gateway.tokenizer import Tokenizer
from paradraft.gateway.verifier_client import Step
from support.models import save_byte_tokenizer

CHAT = [{"role": "user", "content": "Grüße 🙂\u2028"}, {"role": "assistant", "content": " Hi\n"}]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


def stream(tokenizer, tokens, stops, step_sizes):
    async def steps():
        remaining = list(tokens)
        while remaining:
            size = step_sizes()
            step, remaining = remaining[:size], remaining[size:]
            yield Step(step, None if remaining else "length")

    async def collect():
        return [piece async for piece in complete(steps(), tokenizer.codec.decode, [100], stops)]

    pieces = asyncio.run(collect())
    return "".join(piece.text for piece in pieces), pieces[-1].num_tokens, pieces[-1].finish_reason


def test_chats_are_encoded_as_transformers_encodes_them(tokenizer, smollm):
    expected = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    assert tokenizer.encode_chat(CHAT) == expected


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_may_refuse_but_not_escape(tmp_path, template, named):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match=named):
        Tokenizer(tmp_path).encode_chat(CHAT)


def test_a_template_may_mark_text_for_training(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("a{% generation %}b{% endgeneration %}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode_chat(CHAT) == tokenizer.encode("ab")


def test_a_long_text_of_few_tokens_is_encoded_whole(tokenizer):
    text = " internationalization" * 40
    assert tokenizer.encode(text, limit=100) == tokenizer.encode(text)


def test_the_text_and_its_length_do_not_depend_on_how_tokens_arrive(tokenizer):
    rng, alphabet = random.Random(0), ["a", "b", " ", "ab", "\n", "🦄", "語"]
    for _ in range(300):
        text = "".join(rng.choices(alphabet, k=25))
        stops = [
            "".join(rng.choices(alphabet, k=rng.randint(1, 4))) for _ in range(rng.randrange(3))
        ]
        tokens = tokenizer.encode(text)
        streamed = stream(tokenizer, tokens, stops, lambda: rng.randint(1, 6))
        assert streamed == stream(tokenizer, tokens, stops, lambda: 1)

        cuts = [
            end - len(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        ]
        assert streamed[::2] == ((text[: cuts[0]], "stop") if cuts else (text, "length"))


def test_a_character_cut_off_by_the_limit_is_not_lost_silently(tokenizer):
    tokens = tokenizer.encode("a🦄")[:-1]
    assert stream(tokenizer, tokens, [], lambda: 1)[0] == "a\N{REPLACEMENT CHARACTER}"


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    codec = Codec(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, unk_token="<s>"))
    codec.add_special_tokens(["<s>"])
    codec.decoder = decoders.Metaspace()
    detokenizer = Detokenizer(codec.decode, prompt=[0])
    assert "".join(map(detokenizer.push, [1, 2, 0])) == " two one"
