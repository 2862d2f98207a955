"""A weight with an adapter's change merged in."""

import torch
from torch import Tensor

from paradraft.models.blocks import Blocks, round_to_blocks
from paradraft.models.layers import DTYPES, Weight, format_of
from paradraft.models.lora import Change
from paradraft.models.tensors import BLOCK_TYPES, Place

_ROWS_AT_ONCE = 1024  # a whole head in fp32 could take gigabytes


def format_after_merging(stored: str) -> str:
    """Fewer bits would round most of the change away."""
    return "Q8_0" if stored in BLOCK_TYPES else stored


def merge(weight: Weight, change: Change) -> Weight:
    parts = {name: _read(place) for name, place in change.parts.items()}
    if "embedding_A" in parts:
        parts["A"], parts["B"] = parts.pop("embedding_B").T, parts.pop("embedding_A").T
    if (down := parts.pop("A", None)) is not None:
        number, count = change.expert
        down, parts["B"] = down.chunk(count)[number], parts["B"][:, number::count]
    by_row = {name: part[change.rows] for name, part in parts.items()}
    held, merged = format_after_merging(format_of(weight)), list[Tensor]()
    for rows in torch.arange(weight.shape[0]).split(_ROWS_AT_ONCE):
        own = by_row.get("whole", weight).index_select(0, rows).to(torch.float32)
        if down is not None:
            own += change.scale * by_row["B"][rows].float() @ down.float()
        if "magnitude_vector" in by_row:  # DoRA
            own *= (by_row["magnitude_vector"][rows] / own.norm(dim=1))[:, None]
        merged.append(
            round_to_blocks(own, held).rows if held in BLOCK_TYPES else own.to(DTYPES[held])
        )
    return Blocks(held, torch.cat(merged)) if held in BLOCK_TYPES else torch.cat(merged)


def _read(place: Place) -> Tensor:
    return torch.frombuffer(place.read().data, dtype=DTYPES[place.format]).view(place.shape)
