"""Recorded requests, a file each, within a size and an age. A file's name says what it holds."""

import errno
import os
import re
import shutil
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from paradraft.core.files import UNFINISHED, locked, make_private_folder, write_whole
from paradraft.core.settings.engine import RecordingLimits

MAX_RECORDS = 8192  # of each kind
GENERAL_SHARE = 0.25  # of the size, at most
RESERVED_BYTES, RESERVED_SHARE = 2**30, 0.02  # the lesser stays free on the disk

Kind = Literal["traffic", "general"]  # users' requests, or answers to the bundled prompts

_NAME = re.compile(r"(\d{20})-([0-9a-f]{16})-(\d+)-(\d+)-(\d+(?:_\d+)*)\.safetensors")


class Limits(NamedTuple):
    max_bytes: int = RecordingLimits.learn_max_disk
    max_age_hours: float = RecordingLimits.learn_max_age


@dataclass(frozen=True, kw_only=True)
class RecordingSettings:
    folder: str
    max_bytes: int
    max_age_hours: float
    num_layers: int  # of the model


class Entry(NamedTuple):
    time: int  # in nanoseconds since 1970
    prompt_key: int
    num_generated: int
    num_bytes: int
    layers: tuple[int, ...]
    kind: Kind

    @property
    def name(self) -> str:
        sizes, layers = f"{self.num_generated}-{self.num_bytes}", "_".join(map(str, self.layers))
        return f"{self.time:020}-{self.prompt_key:016x}-{sizes}-{layers}.safetensors"


class Store:
    """Several processes may write to it and read it at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = folder / ".store.lock"
        self._purged = folder / ".purged"  # its time says when

    def path_of(self, entry: Entry) -> Path:
        return self._folder / entry.kind / entry.name

    def entries(self, kind: Kind) -> list[Entry]:
        """The oldest first."""
        try:
            names = os.listdir(self._folder / kind)  # noqa: PTH208 (paths are slow to make)
        except FileNotFoundError:
            return []
        return sorted(filter(None, (_parse(name, kind) for name in names)))

    def add(self, records: Sequence[tuple[Entry, bytes]], limits: Limits) -> list[Entry]:
        """Makes room first. Returns all that it then holds, which lacks what found no room."""
        with locked(self._lock):
            purged = self._purged.stat().st_mtime_ns if self._purged.exists() else 0
            contents = {entry: content for entry, content in records if entry.time > purged}
            known = [entry for kind in get_args(Kind) for entry in self.entries(kind)]
            fitting = _select([*known, *contents], limits)
            self._delete([entry for entry in known if entry not in fitting])
            for entry in fitting & contents.keys():
                try:
                    self._write(entry, contents[entry])
                except OSError:
                    fitting.remove(entry)
        return sorted(fitting)

    def expire(self, max_age_hours: float) -> None:
        oldest = _oldest_time(max_age_hours)
        if old := [entry for entry in self.entries("traffic") if entry.time <= oldest]:
            with locked(self._lock):
                self._delete(old)

    def clear(self) -> int:
        with locked(self._lock):
            known = [entry for kind in get_args(Kind) for entry in self.entries(kind)]
            self._delete(known)
            with suppress(OSError):
                self._purged.touch(0o600)
        return len(known)

    def _delete(self, entries: Sequence[Entry]) -> None:
        """With whatever a killed writer left."""
        leftovers = [self._folder / kind / UNFINISHED for kind in get_args(Kind)]
        for path in [*leftovers, *map(self.path_of, entries)]:
            path.unlink(missing_ok=True)

    def _write(self, entry: Entry, content: bytes) -> None:
        disk = shutil.disk_usage(self._folder)
        if disk.free - len(content) < min(RESERVED_BYTES, RESERVED_SHARE * disk.total):
            raise OSError(errno.ENOSPC, "The disk is nearly full.")
        make_private_folder(self._folder / entry.kind)
        write_whole(self.path_of(entry), content)


def _select(entries: Sequence[Entry], limits: Limits) -> set[Entry]:
    """The newest that fit. General answers hold no user's text, and do not age."""
    expired = _oldest_time(limits.max_age_hours)
    general = _newest([e for e in entries if e.kind == "general"], GENERAL_SHARE * limits.max_bytes)
    traffic = [entry for entry in entries if entry.kind == "traffic" and entry.time > expired]
    return general | _newest(traffic, limits.max_bytes - sum(e.num_bytes for e in general))


def _oldest_time(max_age_hours: float) -> float:
    return time.time_ns() - max_age_hours * 3600e9


def _newest(entries: Sequence[Entry], room: float) -> set[Entry]:
    chosen = set()
    for entry in sorted((e for e in entries if e.num_bytes <= room), reverse=True)[:MAX_RECORDS]:
        if (room := room - entry.num_bytes) < 0:
            break
        chosen.add(entry)
    return chosen


@lru_cache(4 * MAX_RECORDS)
def _parse(name: str, kind: Kind) -> Entry | None:
    if not (parts := _NAME.fullmatch(name)):
        return None
    layers = tuple(map(int, parts[5].split("_")))
    return Entry(int(parts[1]), int(parts[2], 16), int(parts[3]), int(parts[4]), layers, kind)


def key_of_prompt(prompt: Sequence[int]) -> int:
    return int.from_bytes(blake2b(array("i", prompt).tobytes(), digest_size=8).digest())
