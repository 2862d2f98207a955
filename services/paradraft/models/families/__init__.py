"""The families that the native engine runs. Each is a file that describes its config as data."""

from collections.abc import Callable
from typing import NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import explaining_config, name_family
from paradraft.models.families import (
    gemma3,
    gemma4,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)
from paradraft.models.families.unknown_keys import refuse_unknown_keys
from paradraft.models.spec import ModelSpec


class Family(NamedTuple):
    classes: str  # that Transformers generates text with, up to ForCausalLM or the like
    defaults: Json  # of every key that it reads, beyond Llama's
    describe: Callable[[Json], ModelSpec]

    @property
    def architectures(self) -> list[str]:
        kinds = "ForCausalLM", "ForConditionalGeneration"
        return [f"{name}{kind}" for name in self.classes.split() for kind in kinds]


# By model_type, without any _text
FAMILIES = {
    "llama": Family("Llama", llama.DEFAULTS, llama.describe),
    "qwen2": Family("Qwen2", qwen2.DEFAULTS, qwen2.describe),
    "qwen3": Family("Qwen3", qwen2.DEFAULTS, qwen3.describe),
    "qwen3_moe": Family("Qwen3Moe", qwen3_moe.DEFAULTS, qwen3_moe.describe),
    "qwen3_5": Family("Qwen3_5", qwen3_5.DEFAULTS, qwen3_5.describe),
    "qwen3_5_moe": Family("Qwen3_5Moe", qwen3_5_moe.DEFAULTS, qwen3_5_moe.describe),
    "smollm3": Family("SmolLM3", smollm3.DEFAULTS, smollm3.describe),
    "mistral": Family("Mistral Ministral Mistral3", mistral.DEFAULTS, mistral.describe),
    "ministral": Family("Ministral Mistral", mistral.DEFAULTS, mistral.describe),
    "ministral3": Family("Ministral3 Mistral3", ministral3.DEFAULTS, ministral3.describe),
    "mixtral": Family("Mixtral", mixtral.DEFAULTS, mixtral.describe),
    "phi3": Family("Phi3", phi3.DEFAULTS, phi3.describe),
    "gemma3": Family("Gemma3", gemma3.DEFAULTS, gemma3.describe),
    "gemma4": Family("Gemma4", gemma4.DEFAULTS, gemma4.describe),
    "gemma4_unified": Family("Gemma4Unified", gemma4.UNIFIED_DEFAULTS, gemma4.describe),
}


def find_family(config: Json) -> Family | None:
    return FAMILIES.get(name_family(config))


def with_defaults(config: Json) -> Json:
    return family.defaults | config if (family := find_family(config)) else config


def describe_model(config: Json) -> ModelSpec:
    """Or a refusal that names what is not supported."""
    family, architectures = find_family(config), config.get("architectures")
    try:
        with explaining_config():
            if not family or (architectures and {*architectures}.isdisjoint(family.architectures)):
                raise _refuse_architecture(config)
            if quantization := config.get("quantization_config") or config.get("quantization"):
                method = quantization.get("quant_method") or f"{quantization.get('bits')} bits"
                raise UserError(f"Quantised safetensors ({method}) are not supported; GGUF is.")
            refuse_unknown_keys(config, family.defaults)
            return family.describe(family.defaults | config)
    except UserError as error:
        is_damaged = error.__cause__ is not None
        raise error if is_damaged else UserError(f"{error} Try --engine vllm.") from None


def _refuse_architecture(config: Json) -> UserError:
    name = (config.get("architectures") or ["of this model"])[0]
    lacking = ", with its latent attention," if config.get("kv_lora_rank") else ""
    return UserError(
        f"The architecture {name} (model_type {config.get('model_type')!r}){lacking} "
        f"is not supported. These model types are: {', '.join(FAMILIES)}."
    )
