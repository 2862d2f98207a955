"""Keeps a folder to one trainer, which tells the others what it is doing."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, cast, get_args

from paradraft.core.errors import UserError
from paradraft.core.files import open_private, try_to_lock

Activity = Literal["absent", "waiting", "pinned", "answering", "training", "yielding", "failing"]

_FILE = ".trainer"
_WIDTH = 16  # one write in place needs no room on the disk, and is never seen in part


class Presence:
    def __init__(self, folder: Path) -> None:
        self._file = open_private(folder / _FILE, os.O_WRONLY)
        self._activity: Activity = "absent"
        if not try_to_lock(self._file):
            self.close()
            raise UserError(
                f"Another trainer is learning in {folder}. Choose another --learn folder."
            )
        self.tell("waiting")

    def tell(self, activity: Activity) -> None:
        if activity != self._activity:
            self._activity = activity
            with suppress(OSError):
                os.pwrite(self._file, activity.ljust(_WIDTH).encode(), 0)

    def close(self) -> None:
        os.close(self._file)


def read_activity(folder: Path) -> Activity:
    with suppress(OSError), (folder / _FILE).open(errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            told = file.read(_WIDTH).strip()
            return cast(Activity, told) if told in get_args(Activity) else "waiting"
    return "absent"
