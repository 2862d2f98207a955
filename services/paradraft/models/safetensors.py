"""A folder's safetensors files, read without torch."""

import json
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paradraft.core.errors import UserError
from paradraft.models.hub import weight_paths
from paradraft.models.tensors import Place, PlacedTensors


class Safetensors(PlacedTensors):
    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        super().__init__({})
        for path in weight_paths(folder):
            if not path.is_file():
                raise UserError(f"{folder} lacks {path.name}. Weights must be safetensors.")
            self.places |= {rename(name): place for name, place in read_places(path).items()}


def read_places(path: Path) -> dict[str, Place]:
    try:
        # The library checks the file, but gives bf16 only to torch.
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            first, entries = file.tell(), {name: header[name] for name in checked.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    return {
        name: Place(
            one["dtype"], tuple(one["shape"]), path, *(first + n for n in one["data_offsets"])
        )
        for name, one in entries.items()
    }
