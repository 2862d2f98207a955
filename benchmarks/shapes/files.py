"""Q4_K_M files with random weights, made by llama.cpp's own converter and quantiser."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONVERT = Path(__file__).parents[2] / "tests" / "oracles" / "convert.py"
NUM_NOISES = 2**26 - 5  # a prime, so that no row repeats another
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _shape(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(SIZES + HEADS, sizes, strict=True)), **more}


SHAPES = {
    "gemma-3-1b": _shape("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, sliding_window=512),
    "qwen3.5-2b": _shape(
        *("qwen3_5_text", 248_320, 2048, 6144, 24, 8, 2, 256),
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "qwen3-30b-a3b-12": _shape(
        *("qwen3_moe", 151_936, 2048, 6144, 12, 32, 4, 128), norm_topk_prob=True
    ),
}


def provide_file(name: str, folder: Path, llama_cpp: Path, binaries: Path) -> Path:
    """It is kept for later runs."""
    model, wide, path = (folder / f"{name}{end}" for end in ("", ".gguf", "-Q4_K_M.gguf"))
    if not path.exists():
        config = transformers.AutoConfig.for_model(**SHAPES[name])
        _save_weights(model, config)
        _save_tokenizer(model, config.vocab_size)
        flags = ["--outtype", "bf16", *["--no-mtp"] * name.startswith("qwen3.5")]
        subprocess.check_call([sys.executable, CONVERT, llama_cpp, model, "--", *flags])
        shutil.rmtree(model)
        unfinished = path.with_suffix(".unfinished")
        subprocess.check_call([binaries / "llama-quantize", wide, unfinished, "Q4_K_M"])
        unfinished.rename(path)
        wide.unlink()
    return path


def _save_weights(folder: Path, config: Any) -> None:
    """A file for each tensor, so that the model never has to fit in memory."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    noise, files = torch.randn(NUM_NOISES).bfloat16(), {}
    usual_gain = 1.0 if config.model_type == "qwen3_moe" else 0.0
    for name, parameter in model.named_parameters():
        count, start = parameter.numel(), int(torch.randint(NUM_NOISES, ()))
        values = noise.repeat(math.ceil((start + count) / NUM_NOISES))[start : start + count]
        if parameter.ndim == 1:
            values = 0.1 * values + (1.0 if "linear_attn.norm" in name else usual_gain)
        else:  # a token's own embedding must count, or every token would choose the same experts
            is_input = "embed_tokens" in name and not config.tie_word_embeddings
            values = values * (3 if is_input else parameter.shape[-1] ** -0.5)
        files[name] = f"model-{len(files)}.safetensors"
        save_file({name: values.view(parameter.shape)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _save_tokenizer(folder: Path, size: int) -> None:
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "zq"]
    symbols += [f"Ġ{number}" for number in range(len(symbols), size)]
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(symbols)}, [("z", "q")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    wrapped.save_pretrained(folder)
