"""A folder's safetensors files, read without torch."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.hub import weight_paths
from paradraft.models.tensors import Stored, map_bytes


class Safetensors(Mapping[str, Stored]):
    def __init__(self, folder: Path, rename: Callable[[str], str]) -> None:
        self._places: dict[str, tuple[Path, int, Json]] = {}
        for path in weight_paths(folder):
            if not path.is_file():
                raise UserError(f"{folder} lacks {path.name}. Weights must be safetensors.")
            try:
                # The library checks the file, but gives bf16 only to torch.
                with safe_open(path, "numpy") as checked, path.open("rb") as file:
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                    for name in checked.offset_keys():
                        self._places[rename(name)] = path, file.tell(), header[name]
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {error}") from error

    def __getitem__(self, name: str) -> Stored:
        path, first, entry = self._places[name]
        start, end = (first + offset for offset in entry["data_offsets"])
        return Stored(entry["dtype"], tuple(entry["shape"]), map_bytes(path, start, end))

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
