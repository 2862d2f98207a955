"""Between text and tokens: chat templates, streaming text and stop strings."""

import json
import random

import pytest
from tokenizers import Tokenizer as Codec
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import TextSettings
from paradraft.gateway.dialects.openai.bodies import ChatBody, CompletionBody
from paradraft.text.prompt_files import Chat
from paradraft.text.served_model import ServedModel
from paradraft.text.text_stream import Detokenizer
from paradraft.text.tokenizer import Tokenizer
from paradraft.verifier.grammar import GrammarCompiler
from support.jobs import complete, plan
from support.models import lark, save_byte_tokenizer, source_of

CHAT = [{"role": "user", "content": "Grüße 🙂\u2028"}, {"role": "assistant", "content": " Hi\n"}]


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(source_of(smollm))


@pytest.fixture(scope="module")
def model(smollm):
    return ServedModel(source_of(smollm))


def stream(model, tokens, step_sizes, **fields):
    job = plan(model, CompletionBody, prompt=[100], max_tokens=500, **fields)
    pieces = complete(model, job, tokens, step_sizes, "length")
    text = "".join(piece.delta.content for piece in pieces)
    return text, sum(len(piece.tokens) for piece in pieces), pieces[-1].finish_reason


def test_chats_are_encoded_as_transformers_encodes_them(model, smollm):
    expected = AutoTokenizer.from_pretrained(smollm).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    assert model.encode_chat(Chat(CHAT)) == expected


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
        ServedModel(source_of(tmp_path)).encode_chat(Chat(CHAT))


def test_a_template_may_mark_text_for_training(tmp_path):
    save_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("a{% generation %}b{% endgeneration %}")
    model = ServedModel(source_of(tmp_path))
    assert model.encode_chat(Chat(CHAT)) == model.tokenizer.encode("ab")


def test_a_long_text_of_few_tokens_is_encoded_whole(tokenizer):
    text = " internationalization" * 40
    assert tokenizer.encode(text, limit=100) == tokenizer.encode(text)


@pytest.mark.parametrize("part", ["1 ", " internationalization", "🦄", " ", "<|im_end|>"])
def test_a_long_text_is_exact_within_the_limit_and_costs_little_beyond(
    tokenizer, part, monkeypatch
):
    whole = tokenizer.encode(text := part * (100_000 // len(part)))
    assert tokenizer.encode(text, limit=len(whole)) == whole
    lengths, encode = [], tokenizer.encode

    def watched(text, *arguments, **options):
        lengths.append(len(text))
        return encode(text, *arguments, **options)

    monkeypatch.setattr(tokenizer, "encode", watched)
    assert len(whole) < len(encode(text * 40, limit=len(whole))) < 2 * len(whole) + 1000
    assert sum(lengths) < 2 * len(text)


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
    detokenizer = Detokenizer(Tokenizer(source_of(tmp_path)), prompt=[0], hidden={2})
    assert "".join(map(detokenizer.push, [1, 2, 0])) == " two one"


SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_GEMMAS = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = {
    "byte-level": decoders.ByteLevel(),
    "gemma": decoders.Sequence(_GEMMAS),
    "llama 2": decoders.Sequence([*_GEMMAS, decoders.Strip(" ", 1, 0)]),
    "metaspace": decoders.Metaspace(),
    "metaspace without a prefix": decoders.Metaspace(prepend_scheme="never"),
    "wordpiece": decoders.WordPiece(),
    "none": None,
}


def save_model_with(folder, decoder):
    words = ["<s>", "a", f"{SPACE}b", SPACE, "Ġc", "##d", "<0x41>", "<0x20>", "<0xC3>", "<0xA9>"]
    codec = Codec(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<s>"))
    codec.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    codec.add_special_tokens(["<s>"])
    codec.add_tokens([4 * SPACE, "  ", f"<x{SPACE}y>"])
    codec.decoder = decoder
    codec.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    return ServedModel(source_of(folder), TextSettings(chat_template="{{ messages[-1].content }}"))


@pytest.mark.parametrize("kind", DECODERS)
def test_streamed_text_is_what_the_tokenizer_decodes(tmp_path, kind):
    model, rng = save_model_with(tmp_path, DECODERS[kind]), random.Random(0)
    decode, runs = model.tokenizer.codec.decode, [[8, 9], *([n] for n in {*range(13)} - {8, 9})]
    for _ in range(200):
        tokens = [token for run in rng.choices(runs, k=4) for token in run]

        def text_of(body_type, tokens=tokens, **fields):
            pieces = complete(model, plan(model, body_type, **fields), tokens, lambda: 2, "length")
            return "".join(piece.delta.content for piece in pieces)

        assert text_of(ChatBody, messages=CHAT) == decode(tokens)
        going_on = decode([1, *tokens])[1:]
        assert text_of(CompletionBody, prompt=[1]) == going_on
        assert text_of(ChatBody, messages=CHAT, continue_final_message=True) == going_on
        echo = plan(model, CompletionBody, prompt=tokens, echo=True).prompts[0].echo
        assert echo.text == decode(tokens, skip_special_tokens=False)


def test_tokens_that_only_the_config_lists_are_known(tmp_path):
    save_byte_tokenizer(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    listed = {
        "258": {"content": "café", "special": False},
        "257": {"content": "<eot>", "special": True},
    }
    listed["259"] = {"content": "tea", "special": False}
    config |= {"added_tokens_decoder": listed, "eos_token": "<eot>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer, text = Tokenizer(source_of(tmp_path)), "a café<eot>"
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert "".join(map(Detokenizer(tokenizer).push, tokenizer.encode(text))) == text
    assert (tokenizer.special_ids, source_of(tmp_path).eos_tokens) == ({0, 257}, {257})
    grammar = GrammarCompiler(source_of(tmp_path), 260).compile(lark('start: "tea"'))
    assert grammar.count_allowed([259, 257]) == 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "<|im_start|>"}, ("a", 2, "stop")),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, ("a", 2, "stop")),
        ({"stop": "<|im_start|>", "skip_special_tokens": False}, ("a", 2, "stop")),
        ({"stop": "<|im_start|>user"}, ("ab", 5, "stop")),
        ({"stop": "<|im_start|>user!"}, ("abuser", 5, "length")),
        ({"stop": ["im_start", "<|im_end|>"]}, ("abuser", 5, "length")),
    ],
    ids=str,
)
def test_a_stop_string_may_name_a_special_token(model, tokenizer, fields, expected):
    tokens = tokenizer.encode("a<|im_start|>b<|im_start|>user")
    assert stream(model, tokens, lambda: 2, **fields) == expected
