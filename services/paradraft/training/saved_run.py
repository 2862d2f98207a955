"""The state from which a killed run goes on. docs/reference/stored-formats.md gives the format."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.models.weights import save_tensors

FILE_NAME = "training-state.safetensors"
FORMAT_VERSION = "1"
WORK_PER_SAVE = 100  # times as long as saving takes


@dataclass
class Progress:
    steps: int = 0
    batches: int = 0
    seconds: float = 0.0  # of the optimiser's time


class SavedRun:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Refuses the state of a run with another `identity`."""
        self._path = folder / FILE_NAME
        self._identity: dict[str, Any] = {}
        self._next_save = 0.0
        self.progress = Progress()
        if self._path.exists():
            self._identity, self.progress = self._read()
        self.require(identity)

    def require(self, identity: dict[str, Any]) -> None:
        """More that a resumed run must share with the killed one."""
        for name, wanted in identity.items():
            if self._identity.setdefault(name, wanted) != wanted:
                raise UserError(
                    f"{self._path.parent} holds an unfinished run that differs from this one in "
                    f"its {name}. Repeat that run's command, or choose another --out."
                )

    def restore(self, tensors: dict[str, Tensor]) -> None:
        with safe_open(self._path, "pt") as file:
            names = file.keys()
            stored = {name: file.get_slice(name).get_shape() for name in names}
            if stored != {name: [*tensor.shape] for name, tensor in tensors.items()}:
                raise UserError(
                    f"{self._path.parent} holds an unfinished run of another network, so the "
                    "drafter at --init has changed. Finish it with the old one, which for the "
                    "bundled drafter means the old release, or choose another --out."
                )
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, tensors: dict[str, Tensor]) -> None:
        began = time.monotonic()
        run = {"identity": self._identity, "progress": asdict(self.progress)}
        save_tensors(
            self._path, tensors, {"format_version": FORMAT_VERSION, "run": json.dumps(run)}
        )
        self._next_save = began + WORK_PER_SAVE * (time.monotonic() - began)

    def delete(self) -> None:
        self._path.unlink()

    def _read(self) -> tuple[dict[str, Any], Progress]:
        try:
            with safe_open(self._path, "pt") as file:
                metadata = file.metadata()
            if metadata["format_version"] != FORMAT_VERSION:
                raise ValueError(f"its format_version is {metadata['format_version']}")
            run = json.loads(metadata["run"])
            return run["identity"], Progress(**run["progress"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot read {self._path}: {error}. Delete it to start again."
            ) from error
