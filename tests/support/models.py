"""Tiny random models of the real architectures, and engines to run them."""

import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paradraft.core.settings.engine import EngineSettings, Hardware
from paradraft.kernels.backend import BLOCK_SIZE, Capacity
from paradraft.kernels.cpu.library import available_instruction_sets
from paradraft.kernels.hardware import open_backend
from paradraft.models import open_model
from paradraft.models.huggingface import HuggingFaceModel
from paradraft.verifier.grammar import GrammarCompiler
from paradraft.verifier.native import loading
from paradraft.verifier.native.loading import load_engine

INSTRUCTION_SETS = available_instruction_sets()
ALL_KERNELS = [*INSTRUCTION_SETS, "torch"]
VOCAB_SIZE = 261

# No size is a multiple of a vector, so that every kernel meets a ragged end.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 60,
    "intermediate_size": 75,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": 0,
}
# For vLLM, whose kernels take only some sizes.
_ALIGNED = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 40,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
ALIGNED = {"qwen3": _ALIGNED, "qwen3_moe": _ALIGNED | _EXPERTS, "gemma4_text": _ALIGNED | _GEMMA}


def save_tiny_model(folder, model_type, dtype=torch.bfloat16, seed=0, shard="1GB", **overrides):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize_gains_and_biases(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_byte_tokenizer(folder)
    return folder


def save_changed(folder, model_folder, change):
    """A copy of a model, whose tensors `change` has edited."""
    shutil.copytree(model_folder, folder, dirs_exist_ok=True)
    change(tensors := load_file(model_folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_fine_tune(folder, model_folder):
    """It shares the embedding."""
    return save_changed(
        folder, model_folder, lambda tensors: tensors["model.layers.3.mlp.up_proj.weight"].mul_(1.1)
    )


def save_adapter(folder, model_folder, **options):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **options})
    adapted = peft.get_peft_model(load_reference(model_folder), config)
    for parameter in adapted.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(folder)
    return folder


def randomize_gains_and_biases(module):
    """They start as ones and zeros, which would hide a swapped or missing one."""
    for name, tensor in module.state_dict().items():
        if name.endswith("A_log"):  # or a recurrent layer would forget everything at once
            tensor -= 4
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)


def save_byte_tokenizer(folder, template=None, added=(), special=()):
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", *special])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}>"
    config = {"chat_template": template or usual, "eos_token": "<end>"}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def load_reference(folder):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}  # which takes any size
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model.requires_grad_(False)


def source_of(folder):
    """Even of a folder with only a tokenizer."""
    return HuggingFaceModel(str(folder), Path(folder))


def make_backend(kernels="auto", threads=2):
    return open_backend(Hardware(kernels=kernels, threads=threads))


def make_engine(
    path,
    kernels="auto",
    threads=2,
    num_blocks=64,
    quantization=None,
    num_states=16,
    lora=None,
    **settings,
):
    """A family with windows has as many blocks for those. No chunk depends on the clock."""
    settings = {"max_token_gap_ms": 9000} | settings
    backend, model = make_backend(kernels, threads), open_model(str(path), lora)
    config = loading.describe_served(model, EngineSettings(**settings), backend, quantization)
    windows, states = num_blocks * bool(config.cached_window), num_states * bool(config.recurrents)
    length = min(settings.get("max_model_len") or config.max_length, num_blocks * BLOCK_SIZE)
    with patch.object(
        loading, "size_cache", return_value=(Capacity(num_blocks, windows, states), length)
    ):
        return load_engine(model, EngineSettings(**settings), backend, quantization)


def prefill(model, tokens, tap_layers=()):
    """Every position's logits and taps."""
    with model.backend.working():
        states, taps = model.read_alone(tokens, tap_layers)
        return model.logits(states), taps


def add(engine, sequence_id, request):
    """With its grammar compiled, for a tiny model."""
    texts = request.rules.grammar, request.rules.grammar_prefix
    engine.add(sequence_id, request, _byte_compiler().compile(*texts) if texts[0] else None)


def lark(grammar):
    return json.dumps({"grammars": [{"lark_grammar": grammar}]})


@cache
def _byte_compiler():
    with TemporaryDirectory() as folder:
        save_byte_tokenizer(Path(folder))
        compiler = GrammarCompiler(source_of(folder), VOCAB_SIZE)
        compiler.compile(lark('start: "a"'))  # which reads the tokenizer while it is there
        return compiler


def generate(engine, requests, first_id=0):
    """Each request's new tokens."""
    generated = {}
    for sequence_id, request in enumerate(requests, first_id):
        engine.validate(request)
        add(engine, sequence_id, request)
        generated[sequence_id] = []

    def collect(outputs):
        for output in outputs:
            generated[output.sequence_id] += output.tokens

    while engine.num_unfinished:
        engine.step(collect)
    return list(generated.values())


def random_tokens(rng, count):
    return [rng.randrange(1, VOCAB_SIZE) for _ in range(count)]
