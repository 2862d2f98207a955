"""Starting a verifier, and its drafter if it has one, as children of this process."""

import logging
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from paradraft.cli import options, services
from paradraft.cli.child import Child
from paradraft.errors import UserError

log = logging.getLogger(__name__)

WITHOUT_NETWORK = ("lookup", "none")
FLAGS = (*options.HARDWARE_FLAGS, *options.SPECULATION_FLAGS, "drafter_in_process")


def start_verifier(children: ExitStack, model: str, source: str, flags: dict[str, Any]) -> Child:
    """`source` is as for --drafter. `flags` are the verifier's, by their names in a Namespace."""
    flags = flags | ({"no_lookup": True} if source == "none" else {})
    is_in_process = flags.pop("drafter_in_process", False)
    arguments = [model, *_spell(flags)]
    if is_in_process:
        arguments.append(f"--drafter={source}")
    elif source not in WITHOUT_NETWORK:
        hardware = {name: flags[name] for name in options.HARDWARE_FLAGS if name in flags}
        drafter = Child("drafter", [model, f"--drafter={source}", *_spell(hardware)])
        arguments.append(f"--drafter-address={children.enter_context(drafter).wait_for_address()}")
        drafter.on_death(lambda status: log.warning("The drafter died (status %d).", status))
    return children.enter_context(Child("verifier", arguments))


def check_source(args: Namespace, source: str) -> None:
    if source == "lookup" and args.no_lookup:
        raise UserError("--no-lookup leaves nothing to draft with. Did you mean --drafter none?")
    has_drafter = source not in WITHOUT_NETWORK
    if args.drafter_in_process and not has_drafter:
        raise UserError("--drafter-in-process needs a neural drafter.")
    services.check_speculation(
        args,
        has_drafter=has_drafter,
        is_remote=has_drafter and not args.drafter_in_process,
        has_lookup=source != "none" and not args.no_lookup,
    )


def _spell(flags: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in flags.items()
    ]
