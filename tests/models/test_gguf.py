"""A GGUF as a model, against Transformers on the gguf package's weights."""

import random
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import EngineSettings
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.models import open_model
from paradraft.models.blocks import round_to_blocks
from paradraft.models.gguf.file import read_gguf
from paradraft.models.gguf.vocabulary import Vocabulary
from paradraft.models.weights import is_copy
from paradraft.verifier.native.loading import load_engine
from support.families import LLAMA_CPP
from support.gguf_files import BLOCK_TYPES, WIDE, save_gguf
from support.models import (
    INSTRUCTION_SETS,
    load_reference,
    make_engine,
    prefill,
    random_tokens,
    save_tiny_model,
)

SEPARATOR = "\n__ggml_vocab_test__\n"
TOKENS = random_tokens(random.Random(0), 60)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), "llama", **WIDE)


def logits_of(path, kernels, **settings):
    return prefill(make_engine(path, kernels, **settings).model, TOKENS)[0]


def assert_close(actual, expected):
    """The C kernels round a product's inputs to 8 bits."""
    assert (actual - expected).norm() < 0.04 * expected.norm()


def assert_matches(path, reference):
    expected = load_reference(reference)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(path, "torch"), expected, atol=2e-4, rtol=0)
    for kernels in INSTRUCTION_SETS:
        assert_close(logits_of(path, kernels), expected)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_TYPES])
def test_each_type_gives_the_logits_of_its_weights(tmp_path, wide, kind):
    path = save_gguf(tmp_path / "model.gguf", wide, kind, reference=tmp_path / "exact")
    assert_matches(path, tmp_path / "exact")


@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 128}),
        ("smollm3", {"pad_token_id": None}),
    ],
)
def test_each_family_runs_with_a_type_for_each_matrix(tmp_path, family, own):
    folder, rng = save_tiny_model(tmp_path / "model", family, **WIDE | own), random.Random(0)
    kinds = ["F16", "BF16", *BLOCK_TYPES]
    path = save_gguf(tmp_path / "a", folder, lambda _: rng.choice(kinds), reference=tmp_path / "b")
    assert_matches(path, tmp_path / "b")


@pytest.mark.parametrize("scaling", ["linear", "yarn", "llama3"])
def test_rope_is_scaled_as_the_file_says(tmp_path, scaling):
    rope = {"rope_type": scaling, "rope_theta": 1000.0, "factor": 4.0}
    keys = {"llama.rope.scaling.type": scaling, "llama.rope.scaling.factor": 4.0}
    if scaling != "linear":
        rope["original_max_position_embeddings"] = 128
        keys["llama.rope.scaling.original_context_length"] = 128
    if scaling == "llama3":
        rope, keys = rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}, {}
    folder = save_tiny_model(tmp_path / "model", "llama", rope_parameters=rope)

    def add_divisors(tensors):
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](load_reference(folder).config)
        tensors["rope_freqs.weight"] = (1000 ** -(torch.arange(5) / 5) / scaled).numpy(), "F32"

    change = None if keys else add_divisors
    assert_matches(save_gguf(tmp_path / "model.gguf", folder, "F32", keys, change), folder)


def test_a_split_file_opens_by_any_part_and_names_one_that_is_missing(tmp_path, wide):
    whole = logits_of(save_gguf(tmp_path / "whole", wide), "auto")
    save_gguf(tmp_path / "model.gguf", wide, split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("model-*"))
    for name in (first, third, tmp_path):
        assert logits_of(name, "auto").equal(whole)
    with pytest.raises(UserError, match="part 2 of 3, but its name does not"):
        open_model(str(second.rename(tmp_path / "renamed")))
    with pytest.raises(UserError, match=second.name):
        open_model(str(first))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, wide):
    content = save_gguf(tmp_path / "model.gguf", wide).read_bytes()
    for length in [*range(4, 8000, 97), len(content) // 2, len(content) - 40]:
        (tmp_path / "cut.gguf").write_bytes(content[:length])
        with pytest.raises(UserError, match=r"cut\.gguf is truncated"):
            open_model(str(tmp_path / "cut.gguf"))


def replacing(name, shape, kind="F32", dtype="f4"):
    return {"change": lambda tensors: tensors.update({name: (np.zeros(shape, dtype), kind)})}


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (replacing("blk.1.ffn_up.weight", (512, 110), "Q3_K", "u1"), "ffn_up.weight .* type Q3_K"),
        (replacing("blk.1.ffn_up.weight", (511, 256)), r"\[511, 256\].* imply \[512, 256\]"),
        (replacing("blk.0.attn_sinks.weight", 4), "has the tensor blk.0.attn_sinks.weight"),
        (replacing("rope_freqs.weight", 5), "divisors must be 32 positive"),
        ({"change": lambda own: own.pop("blk.2.attn_k.weight")}, "lacks the tensor blk.2.attn_k"),
        ({"keys": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"keys": {"llama.block_count": 3}}, "has the tensor blk.3"),
        ({"keys": {"llama.block_count": 2**31 - 1}}, "too few tensors"),
        ({"keys": {"llama.block_count": None}}, "lacks the key llama.block_count"),
        ({"keys": {"llama.attention.head_count": "four"}}, "'four' is not a whole number"),
        ({"keys": {"llama.expert_gating_func": 2}}, "sets llama.expert_gating_func"),
        ({"keys": {"llama.attention.causal": False}}, "sets llama.attention.causal"),
        ({"keys": {"llama.rope.dimension_count": 32}}, "rope_dim"),
        ({"keys": {"llama.rope.scaling.type": "mystery"}}, "mystery"),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, "not as many token types"),
        ({"keys": {"tokenizer.ggml.pre": "future"}}, "tokenizer.ggml.pre 'future'"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "tokenizer.ggml.model 't5'"),
        ({"keys": {"tokenizer.ggml.merges": ["no such"]}}, "Cannot read the tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, wide, fault, named):
    path = save_gguf(tmp_path / "model.gguf", wide, **fault)
    with pytest.raises(UserError, match=named) as refusal:
        _ = open_model(str(path)).tokenizer
    assert str(path) in str(refusal.value)


def test_a_file_of_another_format_is_refused(wide):
    with pytest.raises(UserError, match="not a GGUF file"):
        open_model(str(wide / "model.safetensors"))


def test_blocks_are_not_rounded_again(tmp_path, wide):
    path = save_gguf(tmp_path / "model.gguf", wide, "Q5_0")
    with pytest.raises(UserError, match="round weights again that are Q5_0"):
        make_engine(path, quantization="q4_0")
    like_a_gpu = TorchBackend(torch.device("cpu"), torch.bfloat16)
    with pytest.raises(UserError, match="Q5_0 run only on --device cpu"):
        load_engine(open_model(str(path)), EngineSettings(), like_a_gpu)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_quantization_gives_the_model_of_such_a_file(tmp_path, wide, kind):
    tables = {"token_embd.weight": "BF16", "output.weight": "Q8_0"}
    path = save_gguf(tmp_path / "model.gguf", wide, lambda name: tables.get(name, kind))
    assert logits_of(wide, "auto", quantization=kind.lower()).equal(logits_of(path, "auto"))


def test_its_text_settings_are_read(tmp_path, wide):
    keys = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.bos_token_id": 9,
        "tokenizer.ggml.add_bos_token": True,
    }
    model = open_model(str(save_gguf(tmp_path / "model.gguf", wide, keys=keys)))
    assert model.generation_config == {"temperature": 0.6, "top_k": 20}
    assert model.chat_templates.keys() == {"default", "tool_use"}
    assert model.eos_tokens == {0, 7}
    assert model.named_tokens == {"bos_token": ")", "eos_token": "<end>"}
    assert model.tokenizer.encode("!<end>").ids == [9, 1, 0]


def test_sentencepiece_takes_the_best_scores_and_falls_back_on_bytes(tmp_path, wide):
    pieces = {"\u2581": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "\u2581a": -3}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3, 6, 6] + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * 5 + [*map(float, pieces.values())],
        "tokenizer.ggml.eos_token_id": None,
    }
    model = open_model(str(save_gguf(tmp_path / "model.gguf", wide, keys=keys)))
    ids = model.tokenizer.encode("abc \u00e9</s>").ids
    expected = ["<s>", "\u2581a", "bc", "\u2581", "<0xC3>", "<0xA9>", "</s>"]
    assert [tokens[one] for one in ids] == expected
    assert model.tokenizer.decode(ids) == "abc \u00e9"
    assert model.eos_tokens == {2}


@pytest.mark.parametrize("name", ["gemma-4", "qwen35", "phi-3"])
def test_published_tokenizers_split_llama_cpps_own_cases_as_it_does(name):
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Vocabulary(read_gguf([path])[0], name).build_tokenizer()
    texts, lines = (
        path.with_suffix(end).read_bytes().decode() for end in (".gguf.inp", ".gguf.out")
    )
    cases = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(cases, lines.removesuffix("\n").split("\n"), strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert (ids, tokenizer.decode(ids)) == ([*map(int, line.split())], text)


def test_phi_3_s_marks_swallow_the_space_after_them():
    keys, _ = read_gguf([LLAMA_CPP / "models" / "ggml-vocab-phi-3.gguf"])
    tokenizer, chat = (
        Vocabulary(keys, "").build_tokenizer(),
        "<|user|>\nHello<|end|>\n<|assistant|>\n",
    )
    assert tokenizer.encode(chat, add_special_tokens=False).ids == [32010, 15043, 32007, 32001]


def test_smollm_s_tokenizer_is_the_same_from_a_gguf(smollm, smollm_gguf):
    ours = open_model(str(smollm_gguf)).tokenizer
    theirs, rng = Tokenizer.from_file(str(smollm / "tokenizer.json")), random.Random(0)
    parts = re.findall(
        r"\w+|\W", "It's 1984,  I'LL\t\r\n\n say caf\u00e9 \u65e5\u672c \U0001f999 x_y"
    )
    for _ in range(300):
        text = "".join(rng.choices([*parts, "<|im_end|>"], k=20))
        assert ours.encode(text).ids == theirs.encode(text).ids
        assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text


def test_a_chat_s_end_token_counts_even_if_it_is_mistyped(tmp_path, wide):
    tokens = ["a", "b", "ab", "<|im_end|>", "</s>"]
    keys = {"tokens": tokens, "token_type": [1] * 5, "merges": ["a b"], "eos_token_id": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = open_model(str(save_gguf(tmp_path / "model.gguf", wide, keys=keys)))
    assert model.eos_tokens == {3}
    assert model.tokenizer.encode("ab<|im_end|>").ids == [2, 3]


@pytest.mark.parametrize(("kind", "change"), [("Q8_0", 0.03), ("Q4_0", 0.2)])
def test_a_rounded_copy_is_told_from_other_weights(kind, change):
    rows = torch.randn(64, 256, generator=torch.manual_seed(0)).bfloat16()
    rounded = round_to_blocks(rows, kind).to(torch.bfloat16)
    assert is_copy(rows, rounded, kind)
    assert not is_copy(rows, rounded, "BF16")
    assert not is_copy(rows + change * torch.randn_like(rows), rounded, kind)
    assert not is_copy(rows[:, :128], rounded, kind)
