"""Between text and tokens: chat templates, streaming text and stop strings."""

import random

import pytest
from tokenizers import Tokenizer as Codec
from tokenizers import decoders, models
from transformers import AutoTokenizer

from paradraft.errors import UserError
from paradraft.gateway.bodies.text import CompletionBody
from paradraft.gateway.served_model import ServedModel
from paradraft.gateway.text_stream import Detokenizer
from paradraft.gateway.tokenizer import Tokenizer
from support.jobs import complete, plan
from support.models import save_byte_tokenizer

CHAT = [{"role": "user", "content": "Grüße 🙂\u2028"}, {"role": "assistant", "content": " Hi\n"}]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm)


@pytest.fixture(scope="module")
def model(smollm):
    return ServedModel(str(smollm))


def stream(model, tokens, step_sizes, **fields):
    job = plan(model, CompletionBody, prompt=[100], max_tokens=500, **fields)
    pieces = complete(model, job, tokens, step_sizes, "length")
    text = "".join(piece.delta.content for piece in pieces)
    return text, sum(len(piece.tokens) for piece in pieces), pieces[-1].finish_reason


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
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ 1 // 0 }}", "by zero"),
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


def test_the_text_and_its_length_do_not_depend_on_how_tokens_arrive(model, tokenizer):
    rng, alphabet = random.Random(0), ["a", "b", " ", "ab", "\n", "🦄", "語"]
    for _ in range(300):
        text = "".join(rng.choices(alphabet, k=25))
        stops = [
            "".join(rng.choices(alphabet, k=rng.randint(1, 4))) for _ in range(rng.randrange(3))
        ]
        tokens = tokenizer.encode(text)
        streamed = stream(model, tokens, lambda: rng.randint(1, 6), stop=stops)
        assert streamed == stream(model, tokens, lambda: 1, stop=stops)

        cuts = [
            end - len(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len, reverse=True)
            if text[:end].endswith(stop)
        ]
        assert streamed[::2] == ((text[: cuts[0]], "stop") if cuts else (text, "length"))


def test_half_a_character_is_never_sent_and_a_prompt_may_end_with_one(model, tokenizer):
    *start, rest = tokenizer.encode("a🦄")
    assert stream(model, start, lambda: 1)[0] == "a"
    assert Detokenizer(tokenizer, prompt=start).push(rest) == "🦄"


def test_a_stop_string_may_be_kept_and_waits_for_min_tokens(model, tokenizer):
    tokens = tokenizer.encode("one, two, three, four")
    kept = stream(model, tokens, lambda: 4, stop=",", include_stop_str_in_output=True)
    assert kept == ("one,", 2, "stop")
    assert stream(model, tokens, lambda: 4, stop=",", min_tokens=2) == ("one, two", 4, "stop")
    assert stream(model, tokens, lambda: 4, stop=", t", min_tokens=2) == ("one", 3, "stop")


def test_spaces_survive_a_tokenizer_that_strips_the_first(tmp_path):
    codec = Codec(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, unk_token="<s>"))
    codec.add_special_tokens(["<s>"])
    codec.decoder = decoders.Metaspace()
    codec.save(str(tmp_path / "tokenizer.json"))
    detokenizer = Detokenizer(Tokenizer(tmp_path), prompt=[0], hidden={2})
    assert "".join(map(detokenizer.push, [1, 2, 0])) == " two one"
