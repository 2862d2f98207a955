"""A PEFT adapter, checked against its model. `merging.py` applies it. This needs no torch."""

import math
import re
from hashlib import file_digest, sha256
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from paradraft.core.errors import UserError
from paradraft.core.files import Json, read_json
from paradraft.models.bundles import transformers_bundles
from paradraft.models.safetensors import read_places
from paradraft.models.shapes import model_shapes
from paradraft.models.tensors import HEAD, Place

if TYPE_CHECKING:
    from paradraft.models.source import ModelSource

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_UNDERSTOOD = {"peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"}
# The tensors show what these chose, or they matter only in training.
_IGNORED = {
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "use_dora"),
    *("bias", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout"),
    *("task_type", "base_model_name_or_path", "revision", "inference_mode", "auto_mapping"),
    *("target_parameters", "peft_version", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config"),
}
# Other ways to start change the model's own weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<inner>\.base_layer)?"
    r"\.(?:lora_(?P<part>(?:embedding_)?[AB]|magnitude_vector)(?:\.weight)?|(?P<kind>weight|bias))"
)
_OF_OTHER_SENSES = re.compile(r"vision|visual|audio|projector")


class Change(NamedTuple):
    """To one tensor. Its parts may have rows for others too, as those of a fused qkv_proj do."""

    parts: dict[str, Place]  # by PEFT's names after `lora_`. A replacement is `whole`
    scale: float
    rows: slice
    expert: tuple[int, int] = (0, 1)  # its number among how many, where they share the parts


class Adapter:
    def __init__(self, folder: Path, model: "ModelSource") -> None:
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (folder / name).is_file():
                raise UserError(f"--lora needs a PEFT adapter's folder, and {folder} lacks {name}.")
        self._model, self._config = model, read_json(folder / CONFIG_FILE)
        self._bundles, spec = transformers_bundles(model.spec), model.spec
        self._shapes = model_shapes(spec) | {HEAD: (spec.vocab_size, spec.hidden_size)}
        self.changes: dict[str, Change] = {}  # by the usual name of the model's tensor
        try:
            _check_config(self._config)
            for (module, kind), parts in _group(read_places(folder / WEIGHTS_FILE)).items():
                if module.endswith(".experts"):
                    self._add_to_experts(module, parts)
                else:
                    self._add(module, kind, parts)
            if not self.changes:
                raise UserError("It changes none of the text model's weights.")
        except (
            UserError,
            ArithmeticError,
            AttributeError,
            TypeError,
            ValueError,
            re.error,
        ) as error:
            raise UserError(
                f"Cannot use the adapter {folder} with {model.name}. {error}"
            ) from error
        with (folder / WEIGHTS_FILE).open("rb") as file:
            scales = repr(sorted((name, one.scale) for name, one in self.changes.items()))
            self.digest = sha256(
                file_digest(file, "sha256").digest() + scales.encode()
            ).hexdigest()[:16]

    def _add(self, module: str, kind: str, parts: dict[str, Place]) -> None:
        stored = f"{module.replace('language_model.', '')}.{kind}"
        names = [stored] if stored in self._shapes else self._bundles.get(stored, [stored])
        if not all(name in self._shapes for name in names):
            if _OF_OTHER_SENSES.search(stored) or stored in self._model.tensors():
                return
            raise UserError(f"It changes {module}, which the model lacks.")
        shapes = [self._shapes[name] for name in names]
        _check_parts(stored, parts, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        if self._model.is_converted and (len(shapes[0]) == 1 or self._is_reordered(stored)):
            raise UserError(f"A GGUF holds {stored} in another form. Use the model's safetensors.")
        down = parts.get("A") or parts.get("embedding_A")
        first, scale = 0, self._find_scale(module, down.shape[0]) if down else 0
        for name, shape in zip(names, shapes, strict=True):
            self.changes[name] = Change(parts, scale, slice(first, first := first + shape[0]))

    def _add_to_experts(self, module: str, parts: dict[str, Place]) -> None:
        """PEFT stacks a layer's experts, and only the shapes tell which matrices it adapted."""
        for stack, per_expert in (("gate_up_proj", 2), ("down_proj", 1)):
            names = self._bundles.get(f"{module.replace('language_model.', '')}.{stack}")
            if not names:
                raise UserError(f"It changes {module}, which the model lacks.")
            (height, width), count = self._shapes[names[0]], len(names) // per_expert
            rank = parts["A"].shape[0] // count if "A" in parts else 0
            expected = {"A": (count * rank, width), "B": (per_expert * height, count * rank)}
            if {part: place.shape for part, place in parts.items()} == expected:
                scale = self._find_scale(f"{module}.{stack}", rank)
                for index, name in enumerate(names):
                    number, first = index // per_expert, index % per_expert * height
                    rows = slice(first, first + height)
                    self.changes[name] = Change(parts, scale, rows, (number, count))
                return
        raise UserError(f"Its tensors for {module} do not have the shapes of the model's experts.")

    def _is_reordered(self, name: str) -> bool:
        recurrents = self._model.spec.recurrents if "linear_attn" in name else ()
        return any(one.num_key_heads != one.num_value_heads for one in recurrents)

    def _find_scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
        alpha = float(next(own, self._config.get("lora_alpha", 8)))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


def _check_config(config: Json) -> None:
    if config.get("peft_type") != "LORA":
        raise UserError(f"Its peft_type is {config.get('peft_type')!r}, not LORA.")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UserError(
            f"With init_lora_weights {start!r} it needs other weights. Merge it with PEFT."
        )
    if unknown := [key for key in config.keys() - _UNDERSTOOD - _IGNORED if config[key]]:
        raise UserError(f"It sets {min(unknown)}, which is not supported. Merge it with PEFT.")


def _group(places: dict[str, Place]) -> dict[tuple[str, str], dict[str, Place]]:
    groups: dict[tuple[str, str], dict[str, Place]] = {}
    for name, place in places.items():
        if not (found := _NAME.fullmatch(name)) or place.format not in ("F32", "F16", "BF16"):
            raise UserError(f"It has the tensor {name}, in {place.format}, which is not supported.")
        # An adapter of the experts' second stack wraps that of the first.
        kind = found["kind"] or ("inner" if found["inner"] else "weight")
        groups.setdefault((found["module"], kind), {})[found["part"] or "whole"] = place
    return groups


def _check_parts(name: str, parts: dict[str, Place], shape: tuple[int, ...]) -> None:
    expected = {"whole": shape} if "whole" in parts else {}
    if parts.keys() - {"whole"}:
        num_outputs, num_inputs = shape
        is_table = "embed_tokens" in name
        down, up = ("embedding_A", "embedding_B") if is_table else ("A", "B")
        rank = parts[down].shape[0] if down in parts else 0
        if is_table:
            num_outputs, num_inputs = num_inputs, num_outputs
        elif "magnitude_vector" in parts:
            expected["magnitude_vector"] = (num_outputs,)
        expected |= {down: (rank, num_inputs), up: (num_outputs, rank)}
    if (found := {part: place.shape for part, place in parts.items()}) != expected:
        raise UserError(f"Its tensors for {name} are {found}, but the model needs {expected}.")
