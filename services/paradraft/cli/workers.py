"""Starting a verifier, and its drafter if it has one, as children of this process."""

import logging
from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from paradraft.cli import options, services
from paradraft.cli.child import Child
from paradraft.errors import UserError
from paradraft.gpus import list_gpus

log = logging.getLogger(__name__)

WITHOUT_NETWORK = ("lookup", "none")
FLAGS = (*options.HARDWARE_FLAGS, *options.SPECULATION_FLAGS, "drafter_in_process")
SERVE_FLAGS = (*FLAGS, *options.ENGINE_FLAGS, *options.VLLM_FLAGS, "engine", "drafter_device")


def start_verifier(children: ExitStack, model: str, source: str, flags: dict[str, Any]) -> Child:
    """`source` is as for --drafter. `flags` are the verifier's, by their names in a Namespace."""
    flags = flags | ({"no_lookup": True} if source == "none" else {})
    not_its_own = {"drafter_in_process", "drafter_device"}
    if flags.get("engine") == "vllm":
        not_its_own.update(options.HARDWARE_FLAGS)
    arguments = [model, *spell({name: flags[name] for name in flags if name not in not_its_own})]
    if flags.get("drafter_in_process"):
        arguments.append(f"--drafter={source}")
    elif source not in WITHOUT_NETWORK:
        hardware = {name: flags[name] for name in options.HARDWARE_FLAGS if name in flags}
        has_gpus = flags.get("engine") == "vllm" and bool(list_gpus())
        hardware["device"] = place_drafter(flags, has_gpus=has_gpus)
        drafter = Child("drafter", [model, f"--drafter={source}", *spell(hardware)])
        arguments.append(f"--drafter-address={children.enter_context(drafter).wait_for_address()}")
        drafter.on_death(lambda status: log.warning("The drafter died (status %d).", status))
    return children.enter_context(Child("verifier", arguments))


def place_drafter(flags: dict[str, Any], *, has_gpus: bool) -> str:
    """Beside vLLM it takes the last rank's GPU, which NCCL can reach from the first rank's."""
    if device := flags.get("drafter_device") or flags.get("device"):
        return device
    if flags.get("engine") == "vllm" and has_gpus:
        return f"cuda:{flags.get('tensor_parallel_size', 1) - 1}"
    return "cpu"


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


def spell(flags: dict[str, Any]) -> list[str]:
    return [
        options.flag(name) if one is True else f"{options.flag(name)}={one}"
        for name, value in flags.items()
        for one in (value if isinstance(value, list) else [value])
    ]
