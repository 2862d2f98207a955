"""The state from which a killed run goes on. docs/reference/stored-formats.md gives the format."""

import json
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.drafter.config import DrafterConfig
from paradraft.drafter.design import Shape, design_config
from paradraft.models.hub import BUNDLED
from paradraft.models.shapes import Shapes
from paradraft.models.spec import Dimensions
from paradraft.models.weights import save_tensors
from paradraft.training import version_1

FILE_NAME = "training-state.safetensors"
FORMAT_VERSION = "2"
FIRST_BUNDLED = "bundled with 0.1.0"  # a key of the identity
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
        self.loudness: float | None = None  # the unit of some weights. See `Frozen`
        self._design: Json | None = None
        if self._path.exists():
            self._read()
        self.require(identity)

    def require(self, identity: dict[str, Any]) -> None:
        """More that a resumed run must share with the killed one."""
        for name, wanted in identity.items():
            if self._identity.setdefault(name, wanted) != wanted:
                raise UserError(
                    f"{self._path.parent} holds an unfinished run that differs from this one in "
                    f"its {name}. Repeat that run's command, or choose another --out."
                )

    @property
    def began_from_first_bundled(self) -> bool:
        return FIRST_BUNDLED in self._identity

    def keep_design(self, flags: dict[str, Any], verifier: Dimensions) -> DrafterConfig:
        """A resumed run keeps its flags, layers and taps, whatever the defaults have become."""
        self.require(flags)
        usual = asdict(Shape())
        shape = Shape(**{name: self._identity.setdefault(name, usual[name]) for name in usual})
        design = design_config(shape, verifier)
        if self._design is None:
            is_old = self._path.exists()
            begun = version_1.infer_design(design, verifier, self._path) if is_old else design
            self._design = {"layers": begun.layers, "taps": begun.tap_layers}
        layers, taps = self._design["layers"], tuple(self._design["taps"])
        return replace(design, layers=layers, tap_layers=taps)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        with safe_open(self._path, "pt") as file:
            names = file.keys()
            stored = {name: file.get_tensor(name) for name in names}
            if file.metadata()["format_version"] == "1":
                stored = version_1.convert_tensors(stored, tensors)
            if _shapes(stored) != _shapes(tensors):
                raise UserError(
                    f"{self._path.parent} holds an unfinished run of another network, so the "
                    "drafter at --init has changed. Restore the old one, or choose another --out."
                )
            for name, tensor in tensors.items():
                tensor.copy_(stored[name])

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, tensors: dict[str, Tensor]) -> None:
        began = time.monotonic()
        run = {
            "identity": self._identity,
            "progress": asdict(self.progress),
            "loudness": self.loudness,
            "design": self._design,
        }
        save_tensors(
            self._path, tensors, {"format_version": FORMAT_VERSION, "run": json.dumps(run)}
        )
        self._next_save = began + WORK_PER_SAVE * (time.monotonic() - began)

    def delete(self) -> None:
        self._path.unlink()

    def _read(self) -> None:
        try:
            with safe_open(self._path, "pt") as file:
                metadata = file.metadata()
            if metadata["format_version"] not in ("1", FORMAT_VERSION):
                raise ValueError(f"its format_version is {metadata['format_version']}")
            run = json.loads(metadata["run"])
            if metadata["format_version"] == "1":
                run |= {"loudness": 1.0, "design": None}
                if run["identity"].get("--init") == BUNDLED:
                    run["identity"][FIRST_BUNDLED] = True
            self._identity, self.progress = run["identity"], Progress(**run["progress"])
            self.loudness, self._design = run["loudness"], run["design"]
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"Cannot read {self._path}: {error}. Delete it to start again."
            ) from error


def _shapes(tensors: dict[str, Tensor]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}
