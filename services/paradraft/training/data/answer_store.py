"""The verifier's answers on disk, with as many of their hidden states as there is room for.

docs/reference/stored-formats.md gives the format. Several runs may share a store at once.
"""

import fcntl
import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import read_json
from paradraft.training.data.shard import Answer, Shard, write_shard

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
SHARD_BYTES = 256 * 2**20


class Manifest(NamedTuple):
    """What every answer in a store has in common."""

    model_fingerprint: str
    max_tokens: int
    layers_fingerprint: str


class AnswerStore:
    """Shards appear whole or not at all, so a killed run loses only the one that it was filling."""

    def __init__(
        self, folder: Path, manifest: Manifest, tap_layers: Sequence[int], max_bytes: int | None
    ) -> None:
        """`max_bytes` bounds the states. By default they may grow by half of the free disk."""
        self.answers: dict[int, Answer] = {}
        self.tap_layers = tuple(tap_layers)
        self._folder = folder
        self._shards: dict[Path, Shard] = {}
        self._shard_with_states: dict[int, Shard] = {}
        self._unsaved: list[tuple[Answer, Tensor]] = []
        folder.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._unlabelled_taps = _claim_folder(folder, manifest)
            self.refresh()
            spare = shutil.disk_usage(folder).free // 2
            self._max_bytes = self._num_bytes + spare if max_bytes is None else max_bytes
            if self.room < 0:
                self._trim([*self._shards_of_other_layers(), *self._shards.values()], room=0)

    @property
    def room(self) -> int:
        """In bytes."""
        return self._max_bytes - self._num_bytes - self._num_unsaved_bytes

    def has_states(self, answer: Answer) -> bool:
        return answer.key in self._shard_with_states

    def read_states(self, answer: Answer) -> Tensor | None:
        """[tokens - 1, taps, hidden_size]"""
        shard = self._shard_with_states.get(answer.key)
        return shard.read_states(answer.key, self.tap_layers) if shard else None

    def add(self, answer: Answer, states: Tensor) -> None:
        self._unsaved.append((answer, states))
        if self._num_unsaved_bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._unsaved:
            return
        with self._locked():
            self.refresh()
            self._unsaved = [pair for pair in self._unsaved if self._is_news(pair[0])]
            if not self._unsaved:
                return
            answers, states = map(list, zip(*self._unsaved, strict=True))
            excess = -self.room
            while states and excess > 0:
                excess -= states.pop().nbytes
            path = self._folder / f"answers-{secrets.token_hex(8)}.safetensors"
            write_shard(path, answers, states, self.tap_layers)
            self._unsaved.clear()
            self.refresh()

    def make_room(self, num_bytes: int) -> None:
        """As far as deleting the states of other layers can."""
        with self._locked():
            self.refresh()
            if self.room < num_bytes and (unusable := self._shards_of_other_layers()):
                self._trim(unusable, num_bytes)

    def refresh(self) -> None:
        """Takes in the shards that are new, whoever wrote them."""
        for path in sorted({*self._folder.glob("answers-*.safetensors")} - self._shards.keys()):
            shard = self._shards[path] = Shard(path, self._unlabelled_taps)
            for answer in shard.answers:
                known = self.answers.setdefault(answer.key, answer)
                if shard.holds(answer.key, self.tap_layers) and known.tokens.equal(answer.tokens):
                    self._shard_with_states[answer.key] = shard

    @property
    def _num_bytes(self) -> int:
        return sum(shard.num_state_bytes for shard in self._shards.values())

    @property
    def _num_unsaved_bytes(self) -> int:
        return sum(states.nbytes for _, states in self._unsaved)

    def _is_news(self, answer: Answer) -> bool:
        """Another run may have stored it meanwhile, and on a GPU even with other tokens."""
        known = self.answers.get(answer.key, answer)
        return known.tokens.equal(answer.tokens) and not self.has_states(answer)

    def _shards_of_other_layers(self) -> list[Shard]:
        in_use = set(self._shard_with_states.values())
        return [one for one in self._shards.values() if one.num_state_bytes and one not in in_use]

    def _trim(self, shards: Sequence[Shard], room: int) -> None:
        """Deletes their states in order, until there is such room. Answers never go."""
        log.info("Deleting hidden states from %s, to stay within --max-disk.", self._folder)
        for shard in shards:
            if self.room < room and shard.num_state_bytes:
                write_shard(shard.path, shard.answers, [], ())
                shard.num_state_bytes = 0
        self._shards.clear()
        self._shard_with_states.clear()
        self.refresh()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._folder / "lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _claim_folder(folder: Path, manifest: Manifest) -> tuple[int, ...]:
    """Returns the layers of version 1 shards, which do not name their own."""
    path = folder / "manifest.json"
    stored = read_json(path) if path.exists() else {"format_version": 1, **manifest._asdict()}
    if stored.get("format_version") not in (1, FORMAT_VERSION):
        raise UserError(
            f"The answers in {folder} have format_version {stored.get('format_version')}, "
            f"and this release reads up to {FORMAT_VERSION}."
        )
    if stored["format_version"] == 1:  # which did not record it
        stored["layers_fingerprint"] = manifest.layers_fingerprint
    for name, wanted in manifest._asdict().items():
        if stored.get(name) != wanted:
            raise UserError(
                f"The answers in {folder} have {name} {stored.get(name)}, but this run needs "
                f"{wanted}. Choose another --data-dir."
            )
    if stored["format_version"] != FORMAT_VERSION:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(stored | {"format_version": FORMAT_VERSION}, indent=2) + "\n")
        partial.replace(path)
    return tuple(stored.get("tap_layers", ()))
