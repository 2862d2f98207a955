"""`paradraft learn`, which manages the folder of --learn."""

from dataclasses import MISSING, dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING

from paradraft.cli.command import Command
from paradraft.core.settings import values
from paradraft.core.settings.base import Settings, setting

if TYPE_CHECKING:
    from paradraft.learning.folder import Folder

_VERSION = "0 is the drafter that the server started with"


@dataclass(frozen=True, kw_only=True)
class FolderSettings(Settings):
    folder: str = setting(MISSING, "as given to --learn", values.folder, "DIR", "positional")


@dataclass(frozen=True, kw_only=True)
class RestoreSettings(FolderSettings):
    version: int = setting(MISSING, _VERSION, values.integer(0), "VERSION", "positional")


@dataclass(frozen=True, kw_only=True)
class PinSettings(FolderSettings):
    version: int | None = setting(
        None,
        f"{_VERSION} (default: the one that serves)",
        values.integer(0),
        "VERSION",
        "positional",
    )


@dataclass(frozen=True, kw_only=True)
class PurgeSettings(FolderSettings):
    versions: bool = setting(False, "and every drafter that was learned from them")


def _open(settings: FolderSettings) -> "Folder":
    from paradraft.learning.folder import Folder

    folder = Folder(settings.folder)
    folder.expire()
    folder.read()  # so that no other folder is touched
    return folder


def _show(settings: FolderSettings) -> None:
    from paradraft.learning.presence import read_activity

    folder = _open(settings)
    ledger, traffic = folder.read(), folder.store.entries("traffic")
    num_bytes = sum(entry.num_bytes for entry in traffic + folder.store.entries("general"))
    num_tokens = sum(entry.num_generated for entry in traffic)
    print(f"Recorded: {len(traffic)} requests, {num_tokens} tokens, {num_bytes / 1e6:.0f} MB")
    print(f"Trainer: {read_activity(folder.path)}")
    _show_choice(folder)
    if ledger.versions:
        print("\nVersion  Made              Requests    Tokens  Accepted length  Standing")
    for version in ledger.versions:
        made, evidence = datetime.fromtimestamp(version.created), version.evidence
        lengths = f"{evidence.before.accepted_length:.2f} to {evidence.after.accepted_length:.2f}"
        print(
            f"{version.number:7}  {made:%Y-%m-%d %H:%M}  {evidence.requests:8}  {evidence.tokens:8}"
            f"  {lengths:15}  {version.standing.replace('_', ' ')}"
        )


def _show_choice(folder: "Folder") -> None:
    ledger = folder.read()
    source = folder.source_of(ledger.serving) or "whichever the server starts with"
    print(f"Drafter: {source}{', pinned' if ledger.is_pinned else ''}")


def _restore(settings: RestoreSettings) -> None:
    with (folder := _open(settings)).edit() as ledger:
        ledger.restore(settings.version)
    _show_choice(folder)


def _pin(settings: PinSettings) -> None:
    with (folder := _open(settings)).edit() as ledger:
        if settings.version is None:
            ledger.choose(ledger.serving)
        else:
            ledger.restore(settings.version)
        ledger.pinned_by = "command"
    _show_choice(folder)


def _unpin(settings: FolderSettings) -> None:
    with (folder := _open(settings)).edit() as ledger:
        ledger.pinned_by = None
    _show_choice(folder)


def _purge(settings: PurgeSettings) -> None:
    from paradraft.learning.folder import Folder

    folder = Folder(settings.folder)
    print(f"Deleted {folder.purge(versions=settings.versions)} records.")
    if settings.versions:
        print("Deleted every learned drafter.")
    elif num_left := len(folder.list_versions()):
        print(f"Learned drafters can reveal users' text, and {num_left} remain. See --versions.")


_action = partial(Command, reads_variables=False)
ACTIONS = {
    "status": _action("list what --learn has recorded and learned", FolderSettings, _show, ["DIR"]),
    "restore": _action("serve an earlier version", RestoreSettings, _restore, ["DIR 2"]),
    "pin": _action("keep to one version, and stop learning", PinSettings, _pin, ["DIR"]),
    "unpin": _action("go on learning", FolderSettings, _unpin, ["DIR"]),
    "purge": _action("delete the recorded requests", PurgeSettings, _purge, ["DIR --versions"]),
}
