"""`paradraft gateway`, `verifier` and `drafter`: one service in this process."""

import asyncio
import gc
import os
import time
from argparse import Namespace
from typing import TYPE_CHECKING

from paradraft.cli import child, engines, options
from paradraft.errors import UserError
from paradraft.model_files import BUNDLED

if TYPE_CHECKING:
    from paradraft.gateway.server import GatewayServer

GATEWAY_PORT, VERIFIER_PORT, DRAFTER_PORT = 8000, 50051, 50052


def define_gateway(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, GATEWAY_PORT)
    options.add_api(parser)
    parser.add_argument(
        "--verifier-address",
        default=f"127.0.0.1:{VERIFIER_PORT}",
        metavar="HOST:PORT",
        help="(default: %(default)s)",
    )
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
    parser.set_defaults(run=run_verifier)


def define_drafter(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_address(parser, DRAFTER_PORT)
    parser.add_argument(
        "--drafter", default=BUNDLED, metavar="DIR|HUB_ID", help="(default: %(default)s)"
    )
    options.add_hardware(parser)
    parser.set_defaults(run=run_drafter)


def run_gateway(args: Namespace) -> None:
    child.follow_parent()
    open_gateway(args).run(args.verifier_address, child.announce)


def open_gateway(args: Namespace) -> "GatewayServer":
    from paradraft.gateway.served_model import ServedModel
    from paradraft.gateway.server import GatewayServer

    model = ServedModel(args.model, **options.given(args, options.API_FLAGS))
    return GatewayServer(model, host=args.host, port=args.port, api_key=args.api_key)


def run_verifier(args: Namespace) -> None:
    has_drafter, is_remote = bool(args.drafter or args.drafter_address), bool(args.drafter_address)
    check_speculation(
        args, has_drafter=has_drafter, is_remote=is_remote, has_lookup=not args.no_lookup
    )
    engines.check_flags(args, native_only=("drafter", *options.HARDWARE_FLAGS))
    _prepare_worker()
    from paradraft.verifier.worker import serve

    with engines.open_engine(args) as engine:
        gc.freeze()  # or a collection would walk all of torch's objects in the middle of a stream
        asyncio.run(
            serve(args.model, engine, host=args.host, port=args.port, announce=child.announce)
        )


def run_drafter(args: Namespace) -> None:
    _prepare_worker()
    from paradraft.drafter.local import LocalDrafter
    from paradraft.drafter.worker import serving
    from paradraft.nn.hardware import open_backend

    drafter = LocalDrafter(args.drafter, args.model, open_backend(options.hardware(args)))
    gc.freeze()
    with serving(drafter, args.host, args.port) as address:
        child.announce(address)
        while True:
            time.sleep(0.1)  # a signal that another thread took is handled only on waking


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


def _prepare_worker() -> None:
    child.follow_parent()
    # The two workers take turns on the same cores. torch reads this when it is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
