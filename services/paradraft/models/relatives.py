"""Smaller models that share a model's tokenizer, and drafters that were published for its shape."""

from paradraft.models.configs import name_family
from paradraft.models.sizes import ModelSize
from paradraft.models.source import ModelSource

MIN_RATIO = 4  # of the model's weights to a sibling's

# By `model_type` and the vocabulary's size without its last three digits, which padding changes.
# Each has its millions of weights, the smallest first.
_SIBLINGS = {
    ("llama", 49): {
        "HuggingFaceTB/SmolLM2-135M-Instruct": 135,
        "HuggingFaceTB/SmolLM2-360M-Instruct": 362,
    },
    ("llama", 128): {"meta-llama/Llama-3.2-1B-Instruct": 1240},
    ("qwen2", 151): {"Qwen/Qwen2.5-0.5B-Instruct": 494},
    ("qwen2", 152): {"Qwen/Qwen2.5-0.5B-Instruct": 494, "Qwen/Qwen2.5-1.5B-Instruct": 1540},
    ("qwen3", 151): {"Qwen/Qwen3-0.6B": 596, "Qwen/Qwen3-1.7B": 1720},
    ("qwen3_moe", 151): {"Qwen/Qwen3-0.6B": 596},
    ("qwen3_5", 248): {"Qwen/Qwen3.5-0.8B": 752},
    ("qwen3_5_moe", 248): {"Qwen/Qwen3.5-0.8B": 752},
    ("gemma3", 262): {"google/gemma-3-270m-it": 268, "google/gemma-3-1b-it": 1000},
}
# By `model_type`, width and depth.
_PUBLISHED = {
    ("qwen3", 2560, 36): ("RedHatAI/Qwen3-4B-speculator.dspark", "z-lab/Qwen3-4B-DFlash-b16"),
    ("qwen3", 4096, 36): tuple(
        f"RedHatAI/Qwen3-8B-speculator.{kind}" for kind in ("eagle3", "peagle", "dflash")
    ),
    ("qwen3_moe", 2048, 48): ("RedHatAI/Qwen3-30B-A3B-speculator.dflash",),
    ("gemma4", 5376, 60): ("RedHatAI/gemma-4-31B-it-speculator.dspark",),
}


def list_siblings(model: ModelSource) -> list[str]:
    """Their tokenizers have yet to be compared with the model's."""
    family = name_family(model.config), model.dimensions.vocab_size // 1000
    return [
        name
        for name, millions in _SIBLINGS.get(family, {}).items()
        if MIN_RATIO * millions * 10**6 <= ModelSize(model).num_weights
    ]


def list_published_drafters(model: ModelSource) -> tuple[str, ...]:
    sizes = model.dimensions
    shape = name_family(model.config), sizes.hidden_size, sizes.num_layers
    return _PUBLISHED.get(shape, ())
