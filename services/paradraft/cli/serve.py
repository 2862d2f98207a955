"""`paradraft serve`: the gateway in this process, and each worker in a child."""

import os
from argparse import Namespace
from contextlib import ExitStack

from paradraft.cli import engines, options, services, workers
from paradraft.errors import UserError
from paradraft.model_files import BUNDLED, DEFAULT_MODEL


def define(parser: options.Parser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--drafter",
        metavar="DIR|HUB_ID|bundled|lookup|none",
        help="(default: bundled for the default model, and lookup for any other)",
    )
    options.add_drafter_placement(parser)
    parser.add_argument(
        "--drafter-device",
        type=options.device,
        metavar="cpu|cuda:N",
        help="(default: --device; with vLLM, the last of its GPUs)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only show placement and memory, from the configs"
    )
    parser.add_argument(
        "--gpu-memory",
        type=options.byte_size,
        metavar="SIZE",
        help="of each GPU in a dry run, such as 40GiB (default: as found, or an 80 GB A100's)",
    )
    options.add_address(parser, services.GATEWAY_PORT)
    options.add_api(parser)
    options.add_speculation(parser)
    options.add_engine(parser)
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    source = args.drafter or (BUNDLED if args.model == DEFAULT_MODEL else "lookup")
    _check(args, source)
    if args.dry_run:
        from paradraft.cli import dry_run

        dry_run.run(args, source)
        return
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # every worker is on this machine
    gateway = services.open_gateway(args)

    with ExitStack() as children:
        flags = options.given(args, workers.SERVE_FLAGS)
        verifier = workers.start_verifier(children, args.model, source, flags)
        verifier_address = verifier.wait_for_address()
        verifier.on_death(lambda _: gateway.stop())
        gateway.run(
            verifier_address,
            lambda url: print(f"Serving {args.model} at {url}/v1 (drafter: {source})", flush=True),
        )
    raise UserError("The verifier died.")  # a signal would have left by KeyboardInterrupt


def _check(args: Namespace, source: str) -> None:
    workers.check_source(args, source)
    has_worker = source not in workers.WITHOUT_NETWORK and not args.drafter_in_process
    native_only = ("drafter_in_process", "device", *(() if has_worker else options.HARDWARE_FLAGS))
    engines.check_flags(args, native_only=native_only)
    if args.drafter_device and not has_worker:
        raise UserError("--drafter-device needs a neural drafter in a process of its own.")
    if args.gpu_memory is not None and not (args.dry_run and args.gpu_memory):
        raise UserError("--gpu-memory is a size above 0, for --dry-run.")
