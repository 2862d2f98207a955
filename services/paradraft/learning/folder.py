"""The layout of the folder, and changes to its ledger."""

import asyncio
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Self, get_args

import pydantic

from paradraft.core.errors import UserError
from paradraft.core.files import (
    locked,
    make_private_folder,
    open_private,
    read_json,
    try_to_lock,
    write_whole,
)
from paradraft.learning.ledger import FORMAT_VERSION, Choice, Ledger
from paradraft.learning.presence import Presence
from paradraft.learning.store import Kind, Store
from paradraft.models.hub import NAMED_DRAFTERS

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 10.0

_LEDGER = pydantic.TypeAdapter(Ledger)


class Folder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.store = Store(self.path)
        self.versions = self.path / "versions"
        self.candidate = self.path / "candidate"
        self._age_limit = self.path / "age-limit.json"  # apart, so that it outlasts a bad ledger
        self._ledger, self._lock = self.path / "ledger.json", self.path / ".ledger.lock"

    @classmethod
    def prepare(cls, path: str | Path) -> Self:
        """Makes it if it is missing or empty."""
        folder = cls(path)
        try:
            folder._create()
        except OSError as error:
            raise UserError(f"Cannot learn in {folder.path}: {error}") from error
        folder.read()
        return folder

    @contextmanager
    def held(self, *, alone: bool) -> Iterator[None]:
        """By `serve` alone, or by any number of services that were started one at a time."""
        with open(self.path / ".server.lock", "ab", opener=open_private) as file:
            if not try_to_lock(file.fileno(), alone=alone):
                raise UserError(
                    f"Another server is learning in {self.path}. Choose another --learn folder."
                )
            if alone:
                Presence(self.path).close()  # which finds a trainer that was started by itself
            yield

    def set_age_limit(self, hours: float) -> None:
        """For those who open the folder without --learn-max-age."""
        content = json.dumps({"format_version": FORMAT_VERSION, "max_age_hours": hours})
        with locked(self._lock):
            write_whole(self._age_limit, content.encode() + b"\n")

    def expire(self) -> None:
        """Without a stored limit nothing is deleted, since the user's may be a long one."""
        try:
            stored = read_json(self._age_limit, optional=True)
            hours = stored.get("max_age_hours")
            if stored.get("format_version") == FORMAT_VERSION and isinstance(hours, int | float):
                self.store.expire(hours)
        except (UserError, OSError) as error:
            log.warning("Old requests cannot be deleted: %s", error)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.to_thread(self.expire)
            await asyncio.sleep(EXPIRY_SECONDS)

    def read(self) -> Ledger:
        if not self._ledger.is_file():
            raise UserError(f"{self.path} is not a folder of --learn: it has no ledger.json.")
        content = read_json(self._ledger)
        if (found := content.get("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{self._ledger} has format_version {found!r}, and this release reads "
                f"{FORMAT_VERSION}. Upgrade Paradraft, or choose another --learn folder."
            )
        try:
            return _LEDGER.validate_python(content)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"]))
            raise UserError(f"Cannot read {self._ledger}: {place}: {problem['msg']}.") from error

    @contextmanager
    def edit(self) -> Iterator[Ledger]:
        """After an error nothing is changed."""
        with locked(self._lock):
            ledger = self.read()
            before = asdict(ledger)
            yield ledger
            if asdict(ledger) != before:
                self._write(ledger)
            self._delete_unlisted_versions(ledger)

    def source_of(self, choice: Choice) -> str:
        return choice if isinstance(choice, str) else str(self.versions / str(choice))

    def choice_of(self, source: str) -> Choice:
        """The same for every spelling of a folder."""
        if source in ("", *NAMED_DRAFTERS):
            return source
        path = Path(source).resolve()
        if path.parent == self.versions and path.name.isdecimal():
            return int(path.name)
        return str(path) if path.exists() else source

    def purge(self, *, versions: bool) -> int:
        """Returns the number of records. Neither a full disk nor a bad ledger may keep any."""
        if not (self._lock.exists() or any(map(self.store.entries, get_args(Kind)))):
            self.read()  # so that no other folder is touched
        num_records = self.store.clear()
        with locked(self._lock):
            shutil.rmtree(self.candidate, ignore_errors=True)
            if versions:
                self._delete_unlisted_versions(Ledger())
            try:
                ledger = self.read()
            except UserError as error:  # which has ended any training
                log.warning("The ledger stays as it is. %s", error)
                return num_records
            ledger.num_purges += 1  # which ends it
            if versions:
                ledger.forget_all_versions()
            self._write(ledger)
        return num_records

    def list_versions(self) -> list[Path]:
        return [path for path in self.versions.glob("[0-9]*") if path.name.isdecimal()]

    def _create(self) -> None:
        make_private_folder(self.path)
        names = {path.name for path in self.path.glob("[!.]*")} - {"lost+found"}
        if names and not self._ledger.exists():
            raise UserError(f"{self.path} holds other files. Give --learn a folder of its own.")
        with locked(self._lock):
            if not self._ledger.exists():
                self._write(Ledger())
        make_private_folder(self.versions)

    def _write(self, ledger: Ledger) -> None:
        write_whole(self._ledger, json.dumps(asdict(ledger), indent=2).encode() + b"\n")

    def _delete_unlisted_versions(self, ledger: Ledger) -> None:
        for path in self.list_versions():
            if not ledger.find(int(path.name)):
                shutil.rmtree(path)


def holding_folder(path: str | None, *, alone: bool) -> AbstractContextManager[None]:
    """That of --learn, if there is one, before anything there is changed."""
    return Folder.prepare(path).held(alone=alone) if path else nullcontext()
