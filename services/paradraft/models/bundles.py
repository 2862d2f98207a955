"""Files rename some tensors, and join others end to end. This gives them their usual form."""

import math
from collections.abc import Iterator, Mapping

from paradraft.core.errors import UserError
from paradraft.models.shapes import MLP_PARTS, MTP_LAYER, Shapes, model_shapes, mtp_shapes
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.models.tensors import BLOCK_TYPES, Place

Bundles = dict[str, list[str]]  # by a file's name for a tensor, the usual names of its parts

QKV = [f"self_attn.{part}_proj.weight" for part in "qkv"]
GATE_AND_UP = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]


def of_experts(layer: LayerSpec, *parts: str) -> list[str]:
    numbers = range(layer.experts.count if layer.experts else 0)
    return [f"mlp.experts.{number}.{part}_proj.weight" for number in numbers for part in parts]


def list_layers(spec: ModelSpec) -> Iterator[tuple[str, LayerSpec]]:
    """With the beginning of their tensors' names. An MTP head's is last."""
    yield from ((f"model.layers.{depth}.", layer) for depth, layer in enumerate(spec.layers))
    if spec.mtp_layer:
        yield MTP_LAYER, spec.mtp_layer


def transformers_bundles(spec: ModelSpec) -> Bundles:
    return {
        f"{prefix}{name}": [f"{prefix}{part}" for part in parts]
        for prefix, layer in list_layers(spec)
        for name, parts in _within_layer(layer).items()
    }


def _within_layer(layer: LayerSpec) -> Bundles:
    bundles = {"self_attn.qkv_proj.weight": QKV, "mlp.gate_up_proj.weight": GATE_AND_UP}
    if not layer.experts:
        return bundles
    for router in ("router.proj", "block_sparse_moe.gate"):
        bundles[f"{router}.weight"] = ["mlp.gate.weight"]
    for owner in ("mlp.experts", "experts"):
        bundles[f"{owner}.gate_up_proj"] = of_experts(layer, "gate", "up")
        bundles[f"{owner}.down_proj"] = of_experts(layer, "down")
    for part, mixtrals in zip(MLP_PARTS, ("w1", "w3", "w2"), strict=True):
        bundles[f"mlp.shared_expert.{part}_proj.weight"] = [f"mlp.{part}_proj.weight"]
        for number, name in enumerate(of_experts(layer, part)):
            bundles[f"block_sparse_moe.experts.{number}.{mixtrals}.weight"] = [name]
            bundles[name.removeprefix("mlp.")] = [name]
    return bundles


def unbundle(
    places: Mapping[str, Place], bundles: Bundles, spec: ModelSpec, owner: str
) -> dict[str, Place]:
    """The parts of those bundles that are there, and that the spec implies."""
    shapes, found = model_shapes(spec) | mtp_shapes(spec), dict[str, Place]()
    for name, parts in bundles.items():
        if name in places and all(part in shapes for part in parts):
            own = {part: shapes[part] for part in parts}
            _check_shape(places[name], own, f"{name} in {owner}")
            found |= _split(places[name], own)
    return found


def _check_shape(place: Place, parts: Shapes, name: str) -> None:
    """Converters drop and add dimensions of one, and stack experts along another."""
    first, *_ = parts.values()
    num_rows = sum(math.prod(shape[:-1]) for shape in parts.values())
    is_matrix = len(first) == 2 and num_rows > 1
    fits = place.shape[-1:] == first[-1:] and math.prod(place.shape[:-1]) == num_rows
    if not fits or (place.format in BLOCK_TYPES and not is_matrix):
        implied = [num_rows, first[-1]] if is_matrix else [*first]
        raise UserError(
            f"{name} is {place.format} of the shape {[*place.shape]}, "
            f"but the model's settings imply {implied}."
        )


def _split(place: Place, parts: Shapes) -> dict[str, Place]:
    row_bytes = (place.end - place.start) // math.prod(place.shape[:-1])
    found, start = {}, place.start
    for name, shape in parts.items():
        end = start + row_bytes * math.prod(shape[:-1])
        found[name], start = place._replace(shape=shape, start=start, end=end), end
    return found
