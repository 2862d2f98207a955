"""`paradraft gateway`, `verifier`, `drafter` and `trainer`: one service in this process."""

import argparse
import asyncio
import gc
import json
import os
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from typing import TYPE_CHECKING, get_args

from paradraft.cli import engines, learning, options, values
from paradraft.cluster import child
from paradraft.core import logs
from paradraft.core.deployment import Role
from paradraft.core.errors import UserError
from paradraft.core.gpus import gpu_number, list_gpus
from paradraft.models import open_model
from paradraft.models.hub import BUNDLED

if TYPE_CHECKING:
    from paradraft.gateway.server import GatewayServer

GATEWAY_PORT, VERIFIER_PORT, DRAFTER_PORT, TRAINER_PORT = 8000, 50051, 50052, 50053
USUAL_VERIFIER = f"127.0.0.1:{VERIFIER_PORT}"
# The two workers take turns on the same cores. torch reads this when it is imported.
WORKER_ENVIRONMENT = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE")}


def define_gateway(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, GATEWAY_PORT)
    options.add_api(parser)
    options.add_admission(parser)
    options.add_drain(parser)
    _add_verifiers(parser, "a name stands for all its addresses")
    learning.add_folder(parser, "swap in the drafters that a trainer makes there")
    parser.set_defaults(run=run_gateway)


def define_verifier(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, VERIFIER_PORT)
    drafter = parser.add_mutually_exclusive_group()
    drafter.add_argument("--drafter-address", metavar="HOST:PORT", help="(default: lookup alone)")
    drafter.add_argument("--drafter", metavar="DIR|HUB_ID|bundled", help="to run in this process")
    options.add_speculation(parser)
    options.add_engine(parser)
    options.add_hardware(parser)
    options.add_drain(parser)
    options.add_stall(parser)
    learning.add_recording(parser)
    # By `serve`, whose flags for a neural drafter also hold for one that is swapped in later.
    parser.add_argument("--checked", action="store_true", help=argparse.SUPPRESS)
    # Also by `serve`: the drafter that may be swapped, and the GPU that needs room for that.
    parser.add_argument("--swap-room", type=json.loads, help=argparse.SUPPRESS)
    parser.set_defaults(run=run_verifier, announce=child.announce)


def define_drafter(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, DRAFTER_PORT)
    parser.add_argument(
        "--drafter", default=BUNDLED, metavar="DIR|HUB_ID", help="(default: %(default)s)"
    )
    options.add_hardware(parser)
    parser.add_argument("--drafter-version", type=int, default=0, help=argparse.SUPPRESS)
    parser.set_defaults(run=run_drafter, announce=child.announce)


def define_trainer(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, TRAINER_PORT)
    learning.add_folder(parser, "that the verifiers record into", required=True)
    learning.add_trainer(parser)
    options.add_chat_template(parser)
    parser.add_argument("--threads", type=values.integer(1, 1024), help="(default: one a core)")
    _add_verifiers(parser, "of each verifier that it gives way to")
    parser.add_argument(
        "--dedicated", action="store_true", help="train all the time: its device is its own"
    )
    parser.set_defaults(run=run_trainer, announce=child.announce)


def define_probe(parser: options.Parser) -> None:
    parser.add_argument("role", choices=get_args(Role))
    parser.add_argument("address", metavar="HOST:PORT")
    parser.set_defaults(run=run_probe)


def run_worker(command: Sequence[str], announce: Callable[[str], None]) -> None:
    """In this process, from any thread."""
    (role, *arguments), parser = command, argparse.ArgumentParser()
    logs.set_up(role)
    {"verifier": define_verifier, "drafter": define_drafter, "trainer": define_trainer}[role](
        parser
    )
    args = parser.parse_args(arguments)
    args.announce = announce
    args.run(args)


def run_probe(args: Namespace) -> None:
    from paradraft.rpc.probe import Probe

    if fault := Probe(args.role, args.address).find_fault():
        raise UserError(f"The {args.role} at {args.address} does not answer ({fault}).")


def run_gateway(args: Namespace) -> None:
    from paradraft.gateway.routing.discovery import ByName

    child.follow_parent()
    verifiers = ByName(args.verifier_address or [USUAL_VERIFIER])
    with learning.holding_folder(args, alone=False):
        open_gateway(args).run(verifiers, None, child.announce)


def open_gateway(args: Namespace) -> "GatewayServer":
    from paradraft.gateway.server import GatewayServer, GatewaySettings
    from paradraft.text.served_model import ServedModel

    args.api_key = options.api_keys(args)
    if args.admin_key in args.api_key:
        raise UserError("--admin-key must differ from --api-key, which every client has.")
    model = ServedModel(open_model(args.model), **options.given(args, options.API_FLAGS))
    settings = {field.name: getattr(args, field.name) for field in fields(GatewaySettings)}
    return GatewayServer(model, GatewaySettings(**settings))


def run_verifier(args: Namespace) -> None:
    has_drafter, is_remote = bool(args.drafter or args.drafter_address), bool(args.drafter_address)
    if not args.checked:
        check_speculation(
            args, has_drafter=has_drafter, is_remote=is_remote, has_lookup=not args.no_lookup
        )
    engines.check_flags(args, native_only=("drafter", *options.HARDWARE_FLAGS))
    learning.check_flags(args)
    _prepare_worker(args.host)
    from paradraft.verifier.worker import ServiceSettings, serve

    settings = ServiceSettings(*(getattr(args, name) for name in ServiceSettings._fields))
    holding = nullcontext() if args.checked else learning.holding_folder(args, alone=False)
    with holding, engines.open_engine(args) as engine:
        gc.freeze()  # or a collection would walk all of torch's objects in the middle of a stream
        asyncio.run(serve(open_model(args.model), engine, settings, args.announce))


def run_drafter(args: Namespace) -> None:
    _prepare_worker(args.host)
    from paradraft.drafter.local import LocalDrafter
    from paradraft.drafter.worker import serving
    from paradraft.kernels.hardware import open_backend

    hardware = options.hardware(args)
    drafter = LocalDrafter(args.drafter, open_model(args.model), open_backend(hardware))
    gc.freeze()
    with serving(drafter, args.host, args.port, args.drafter_version, hardware) as address:
        del drafter  # so that a swap frees it
        args.announce(address)
        while True:
            time.sleep(0.1)  # a signal that another thread took is handled only on waking


def run_trainer(args: Namespace) -> None:
    _prepare_worker(args.host)
    from paradraft.training.online.attempt import Attempt
    from paradraft.training.online.worker import TrainerSettings, serve

    device = args.learn_device or "cpu"
    if device != "cpu" and gpu_number(device) >= (count := len(list_gpus())):
        raise UserError(f"--learn-device {device} needs a GPU, and there are {count}.")
    template = Attempt(
        model=args.model,
        folder=args.learn,
        algorithm=args.learn_algorithm or learning.USUAL_ALGORITHM,
        device=device,
        threads=args.threads,
    )
    verifiers = args.verifier_address or [USUAL_VERIFIER]
    settings = TrainerSettings(args.host, args.port, verifiers, args.dedicated, args.chat_template)
    asyncio.run(serve(template, settings, args.announce))


def check_speculation(
    args: Namespace, *, has_drafter: bool, is_remote: bool, has_lookup: bool
) -> None:
    if args.num_speculative_tokens and not (has_drafter or has_lookup):
        raise UserError("--num-speculative-tokens needs a drafter or lookup.")
    if args.draft_sample_method and getattr(args, "engine", None) == "vllm":
        raise UserError("--draft-sample-method needs --engine native.")
    if args.draft_sample_method and not has_drafter:
        raise UserError("--draft-sample-method needs a neural drafter.")
    if (args.draft_timeout_ms or args.transport) and not is_remote:
        flag = "--transport" if args.transport else "--draft-timeout-ms"
        raise UserError(f"{flag} needs a neural drafter in a process of its own.")


def _add_verifiers(parser: options.Parser, meaning: str) -> None:
    parser.add_argument(
        "--verifier-address",
        type=values.addresses,
        action="extend",
        metavar="HOST:PORT[,...]",
        help=f"{meaning} (default: {USUAL_VERIFIER})",
    )


def _prepare_worker(host: str) -> None:
    from paradraft.rpc.security import check_host

    child.follow_parent()
    os.environ.update(WORKER_ENVIRONMENT)
    check_host(host)
