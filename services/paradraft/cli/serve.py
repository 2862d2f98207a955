"""`paradraft serve`, the gateway with its workers, and `paradraft replica`, those without it."""

import os
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace

from paradraft.cli import engines, learning, options, services, values, workers
from paradraft.cluster import child
from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.models.hub import BUNDLED, DEFAULT_MODEL


def define(parser: options.Parser) -> None:
    _define_workers(parser, services.GATEWAY_PORT)
    options.add_api(parser)
    options.add_admission(parser)
    learning.add_recording(parser, "record requests there, and learn better drafters from them")
    learning.add_trainer(parser)
    group = parser.add_argument_group("placement")
    group.add_argument(
        "--replicas",
        type=values.integer(1, 256),
        default=1,
        metavar="N",
        help="verifiers, each with a drafter (default: 1)",
    )
    cluster = group.add_mutually_exclusive_group()
    cluster.add_argument(
        "--ray-address", metavar="auto|HOST:PORT", help="join this cluster, from one of its nodes"
    )
    cluster.add_argument("--no-ray", action="store_true", help="run workers as child processes")
    group.add_argument(
        "--dry-run", action="store_true", help="only show placement and memory, from the configs"
    )
    group.add_argument(
        "--gpu-memory",
        type=values.byte_size,
        metavar="SIZE",
        help="of each GPU in a dry run, such as 40GiB (default: as found, or an 80 GB A100's)",
    )
    parser.set_defaults(run=run)


def define_replica(parser: options.Parser) -> None:
    _define_workers(parser, services.VERIFIER_PORT)
    learning.add_recording(parser)
    parser.set_defaults(run=run_replica)


def run(args: Namespace) -> None:
    source = _checked_source(args, will_learn=bool(args.learn))
    if args.learn_algorithm and DrafterChoice(source).is_neural:
        raise UserError(
            f"--learn-algorithm is for a model without a drafter, and {source} keeps its own. "
            "Add --drafter lookup to start from nothing."
        )
    if args.gpu_memory is not None and not (args.dry_run and args.gpu_memory):
        raise UserError("--gpu-memory is a size above 0, for --dry-run.")
    if args.dry_run:
        from paradraft.cli import dry_run

        dry_run.run(args, source, may_swap=_may_swap(args))
        return
    from paradraft.cli.placement import open_sites
    from paradraft.cluster.supervisor import Supervisor
    from paradraft.gateway.routing.discovery import supervised

    def announce(url: str) -> None:
        print(f"Serving {args.model} at {url}/v1 (drafter: {supervisor.source})", flush=True)

    with learning.holding_folder(args, alone=True):
        gateway = services.open_gateway(args)
        with (
            open_sites(args, _commands(args)) as (sites, commands),
            closing(Supervisor(sites, commands, source)) as supervisor,
        ):
            supervisor.start()
            gateway.run(supervised(supervisor), supervisor, announce)


def run_replica(args: Namespace) -> None:
    from paradraft.cluster.keeper import Keeper
    from paradraft.rpc.security import check_host

    choice = DrafterChoice(_checked_source(args))
    commands = _commands(args)
    check_host(args.host)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with ExitStack() as stack:
        stack.enter_context(learning.holding_folder(args, alone=False))
        if choice.is_neural and commands.has_drafter_worker:
            arguments = commands.for_drafter(choice)
            keeper = Keeper("drafter", 0, child.Child, lambda: arguments)
            choice = choice._replace(address=stack.enter_context(closing(keeper)).start())
        own = {name: getattr(args, name) for name in ("host", "port", "drain_seconds")}
        command = ["verifier", *commands.for_verifier(choice), *workers.spell(own)]
        services.run_worker(command, child.announce)


def _define_workers(parser: options.Parser, port: int) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--drafter",
        metavar="DIR|HUB_ID|bundled|lookup|none",
        help="(default: bundled for the default model, and lookup for any other)",
    )
    options.add_drafter_placement(parser)
    parser.add_argument(
        "--drafter-device",
        type=values.device,
        metavar="cpu|cuda:N",
        help="(default: --device; with vLLM, the last of its GPUs)",
    )
    options.add_address(parser, port)
    options.add_drain(parser)
    options.add_stall(parser)
    options.add_speculation(parser)
    options.add_engine(parser)
    options.add_hardware(parser)


def _commands(args: Namespace) -> workers.Commands:
    of_learning = (name for name in learning.RECORDING_FLAGS + workers.FOR_TRAINER if name in args)
    flags = options.given(args, (*workers.SERVE_FLAGS, "stall_seconds", *of_learning))
    commands = workers.Commands.for_this_machine(args.model, flags)
    return replace(commands, may_swap=_may_swap(args))


def _may_swap(args: Namespace) -> bool:
    """A replica cannot know what its gateways will ask."""
    is_asked = "admin_key" not in args or bool(args.admin_key or args.learn)
    return is_asked and not args.drafter_in_process


def _checked_source(args: Namespace, *, will_learn: bool = False) -> str:
    source = args.drafter or (BUNDLED if args.model == DEFAULT_MODEL else "lookup")
    learning.check_flags(args)
    if args.learn and args.drafter_in_process:
        raise UserError("--learn swaps drafters, which --drafter-in-process rules out.")
    workers.check_source(args, source, will_learn=will_learn)
    has_worker = (DrafterChoice(source).is_neural or will_learn) and not args.drafter_in_process
    native_only = ("drafter_in_process", "device", *(() if has_worker else options.HARDWARE_FLAGS))
    engines.check_flags(args, native_only=native_only)
    if args.drafter_device and not has_worker:
        raise UserError("--drafter-device needs a neural drafter in a process of its own.")
    return source
