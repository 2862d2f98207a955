"""The verifier's answers and their hidden states, on disk. docs/training.md gives the format."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from paradraft.errors import UserError
from paradraft.model_files import read_json

FORMAT_VERSION = 1
SHARD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Manifest:
    """What every answer in a store has in common."""

    model_fingerprint: str
    tap_layers: list[int]  # the drafter's, then the verifier's last layer, which teaches it
    max_tokens: int
    format_version: int = FORMAT_VERSION


class Answer(NamedTuple):
    key: int
    num_prompt_tokens: int
    tokens: Tensor  # the prompt's, then the answer's
    states: Tensor  # [tokens - 1, taps, hidden_size]


class AnswerStore:
    """Shards appear whole or not at all, so a killed run loses only the one that it was filling."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.answers: dict[int, Answer] = {}  # memory-mapped
        self._folder = folder
        self._unsaved: list[Answer] = []
        self._num_shards = 0
        _claim_folder(folder, manifest)
        while self._next_shard.exists():
            self._map_next_shard()

    def add(self, answer: Answer) -> None:
        self._unsaved.append(answer)
        if sum(unsaved.states.nbytes for unsaved in self._unsaved) >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._unsaved:
            return
        partial = self._next_shard.with_suffix(".partial")
        try:
            save_file(_join(self._unsaved), partial)
        except (SafetensorError, OSError) as error:
            raise UserError(f"Cannot write {partial}: {error}") from error
        partial.rename(self._next_shard)
        self._unsaved.clear()
        self._map_next_shard()

    @property
    def _next_shard(self) -> Path:
        return self._folder / f"answers-{self._num_shards:05}.safetensors"

    def _map_next_shard(self) -> None:
        try:
            shard = load_file(self._next_shard)
        except SafetensorError as error:
            raise UserError(f"Cannot read {self._next_shard}: {error}") from error
        lengths = shard["lengths"].tolist()
        answers = map(
            Answer,
            shard["keys"].tolist(),
            shard["prompt_lengths"].tolist(),
            shard["tokens"].split(lengths),
            shard["states"].split([length - 1 for length in lengths]),
        )
        self.answers.update((answer.key, answer) for answer in answers)
        self._num_shards += 1


def _join(answers: Sequence[Answer]) -> dict[str, Tensor]:
    return {
        "keys": torch.tensor([answer.key for answer in answers]),
        "prompt_lengths": torch.tensor([answer.num_prompt_tokens for answer in answers]),
        "lengths": torch.tensor([len(answer.tokens) for answer in answers]),
        "tokens": torch.cat([answer.tokens for answer in answers]),
        "states": torch.cat([answer.states for answer in answers]),
    }


def _claim_folder(folder: Path, manifest: Manifest) -> None:
    path = folder / "manifest.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(manifest), indent=2) + "\n")
    stored = read_json(path)
    for name, wanted in asdict(manifest).items():
        if stored.get(name) != wanted:
            raise UserError(
                f"The answers in {folder} have {name} {stored.get(name)}, but this run needs "
                f"{wanted}. Choose another --data-dir."
            )
