"""The flags of `--learn`, and `paradraft learn`, which manages its folder."""

from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from paradraft.cli import options, values
from paradraft.core.errors import UserError
from paradraft.learning.store import Limits

if TYPE_CHECKING:
    from paradraft.learning.folder import Folder

RECORDING_FLAGS = ("learn", "learn_max_disk", "learn_max_age")
TRAINER_FLAGS = ("learn_device", "learn_algorithm")
USUAL_ALGORITHM = "eagle3"
MIN_DISK_BYTES = 10**6


def add_folder(parser: options.Parser, meaning: str, *, required: bool = False) -> None:
    parser.add_argument("--learn", type=_folder, required=required, metavar="DIR", help=meaning)


def add_recording(parser: options.Parser, meaning: str = "record requests there") -> None:
    add_folder(parser, f"{meaning}. It then holds users' text (default: off)")
    parser.add_argument(
        "--learn-max-disk",
        type=values.byte_size,
        metavar="SIZE",
        help="for recorded requests (default: 4GiB)",
    )
    parser.add_argument(
        "--learn-max-age",
        type=values.positive_number,
        metavar="HOURS",
        help="after which they are deleted (default: 168)",
    )


def add_trainer(parser: options.Parser) -> None:
    parser.add_argument(
        "--learn-device",
        type=values.device,
        metavar="cpu|cuda:N",
        help="to train on; all the time, if nothing else uses it (default: cpu)",
    )
    parser.add_argument(
        "--learn-algorithm",
        choices=options.ALGORITHMS,
        help=f"for a model without a drafter (default: {USUAL_ALGORITHM})",
    )


def check_flags(args: Namespace) -> None:
    flags = vars(args)
    given = [name for name in RECORDING_FLAGS + TRAINER_FLAGS if flags.get(name) is not None]
    if given and not args.learn:
        raise UserError(f"{options.flag(given[0])} needs --learn.")
    if "learn_max_disk" in given and args.learn_max_disk < MIN_DISK_BYTES:
        raise UserError("--learn-max-disk must be at least 1MB.")


def holding_folder(args: Namespace, *, alone: bool) -> AbstractContextManager[None]:
    """Before anything there is changed."""
    from paradraft.learning.folder import Folder

    return Folder.prepare(args.learn).held(alone=alone) if args.learn else nullcontext()


def limits(args: Namespace) -> Limits:
    usual = Limits()
    return Limits(args.learn_max_disk or usual.max_bytes, args.learn_max_age or usual.max_age_hours)


def define(parser: options.Parser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    by_name = {}
    for name, run, summary in [
        ("status", _show, "list what is recorded and what has been learned"),
        ("restore", _restore, "serve an earlier version, and go on learning from it"),
        ("pin", _pin, "keep to one version: nothing is trained, promoted or rolled back"),
        ("unpin", _unpin, "go on learning"),
        ("purge", _purge, "delete the recorded requests"),
    ]:
        by_name[name] = action = actions.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        action.add_argument("folder", type=_folder, metavar="DIR", help="as given to --learn")
        action.set_defaults(run=run)
    for name, count in (("restore", None), ("pin", "?")):
        by_name[name].add_argument(
            "version",
            type=values.integer(0),
            nargs=count,
            metavar="VERSION",
            help="0 is the drafter that the server started with",
        )
    by_name["purge"].add_argument(
        "--versions", action="store_true", help="and every drafter that was learned from them"
    )


def _folder(text: str) -> str:
    return str(Path(values.not_empty(text)).expanduser().absolute())


def _open(args: Namespace) -> "Folder":
    from paradraft.learning.folder import Folder

    folder = Folder(args.folder)
    folder.expire()
    folder.read()  # so that no other folder is touched
    return folder


def _show(args: Namespace) -> None:
    from paradraft.learning.presence import read_activity

    folder = _open(args)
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


def _restore(args: Namespace) -> None:
    with (folder := _open(args)).edit() as ledger:
        ledger.restore(args.version)
    _show_choice(folder)


def _pin(args: Namespace) -> None:
    with (folder := _open(args)).edit() as ledger:
        if args.version is None:
            ledger.choose(ledger.serving)
        else:
            ledger.restore(args.version)
        ledger.pinned_by = "command"
    _show_choice(folder)


def _unpin(args: Namespace) -> None:
    with (folder := _open(args)).edit() as ledger:
        ledger.pinned_by = None
    _show_choice(folder)


def _purge(args: Namespace) -> None:
    from paradraft.learning.folder import Folder

    folder = Folder(args.folder)
    print(f"Deleted {folder.purge(versions=args.versions)} records.")
    if args.versions:
        print("Deleted every learned drafter.")
    elif num_left := len(folder.list_versions()):
        print(f"Learned drafters can reveal users' text, and {num_left} remain. See --versions.")
