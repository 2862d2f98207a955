"""The families that the native engine runs. Each is a file that describes its config as data."""

from collections.abc import Callable

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.families import llama, qwen2, qwen3, smollm3
from paradraft.models.spec import ModelSpec, explaining_config

# By model_type: the class that Transformers generates text with, and the description.
FAMILIES: dict[str, tuple[str, Callable[[Json], ModelSpec]]] = {
    "llama": ("LlamaForCausalLM", llama.describe),
    "qwen2": ("Qwen2ForCausalLM", qwen2.describe),
    "qwen3": ("Qwen3ForCausalLM", qwen3.describe),
    "smollm3": ("SmolLM3ForCausalLM", smollm3.describe),
}


def describe_model(config: Json) -> ModelSpec:
    """Or a refusal that names what is not supported."""
    model_type = config.get("model_type")
    expected, describe = FAMILIES.get(str(model_type), (None, None))
    architectures = config.get("architectures") or [expected]
    if describe is None or expected not in architectures:
        supported = ", ".join(architecture for architecture, _ in FAMILIES.values())
        raise UserError(
            f"The architecture {architectures[0] or 'of this model'} (model_type {model_type!r}) "
            f"is not supported. Supported: {supported}. Try --engine vllm."
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "quantization_config")
        raise UserError(f"Quantised models ({method}) are not supported. Try --engine vllm.")
    with explaining_config():
        return describe(config)
