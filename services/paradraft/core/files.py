"""JSON files, private files, and files that several processes change in turn."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from paradraft.core.errors import UserError

Json = dict[str, Any]

UNFINISHED = ".unfinished"

_NUM_TRIES = 40  # a reader holds a lock for a moment, and so does a process that is ending


def make_private_folder(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: str | Path, flags: int) -> int:
    """An opener, for `open`."""
    return os.open(path, flags | os.O_CREAT, 0o600)


@contextmanager
def writing_whole(path: Path) -> Iterator[Path]:
    """Gives where to write, so that it appears whole or not at all. One at a time in a folder."""
    unfinished = path.with_name(UNFINISHED)
    try:
        yield unfinished
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with writing_whole(path) as unfinished, open(unfinished, "wb", opener=open_private) as file:
        file.write(content)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    with open(path, "ab", opener=open_private) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def try_to_lock(file: int, *, alone: bool = True, num_tries: int = _NUM_TRIES) -> bool:
    for _ in range(num_tries):
        with suppress(BlockingIOError):
            fcntl.flock(file, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
            return True
        time.sleep(0.05)
    return False


def read_json(path: Path, *, optional: bool = False) -> Json:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content
