"""`paradraft serve`: the gateway in this process, and each worker in a child."""

import logging
from argparse import Namespace
from contextlib import ExitStack

from paradraft.cli import options, services
from paradraft.cli.child import Child
from paradraft.errors import UserError
from paradraft.model_files import DEFAULT_MODEL

log = logging.getLogger(__name__)

_VERIFIER_FLAGS = options.HARDWARE_FLAGS + options.ENGINE_FLAGS + options.SPECULATION_FLAGS


def define(parser: options.Parser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--drafter",
        metavar="DIR|HUB_ID|bundled|lookup|none",
        help="(default: bundled for the default model, and lookup for any other)",
    )
    options.add_address(parser, services.GATEWAY_PORT)
    options.add_api_key(parser)
    options.add_speculation(parser)
    options.add_engine(parser)
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.gateway.server import GatewayServer

    source = args.drafter or (services.BUNDLED if args.model == DEFAULT_MODEL else "lookup")
    if source == "lookup" and args.no_lookup:
        raise UserError("--no-lookup leaves nothing to draft with. Did you mean --drafter none?")
    args.no_lookup |= source == "none"
    has_drafter = source not in ("lookup", "none")
    services.check_speculation(args, has_drafter=has_drafter)
    gateway = GatewayServer(args.model, host=args.host, port=args.port, api_key=args.api_key)

    with ExitStack() as children:
        arguments = _pass_on(args, _VERIFIER_FLAGS)
        if has_drafter:
            drafter_arguments = [f"--drafter={source}", *_pass_on(args, options.HARDWARE_FLAGS)]
            drafter = children.enter_context(Child("drafter", drafter_arguments))
            arguments.append(f"--drafter-address={drafter.wait_for_address()}")
            drafter.on_death(lambda status: log.warning("The drafter died (status %d).", status))
        verifier = children.enter_context(Child("verifier", arguments))
        verifier_address = verifier.wait_for_address()
        verifier.on_death(lambda _: gateway.stop())
        gateway.run(
            verifier_address,
            lambda url: print(f"Serving {args.model} at {url}/v1 (drafter: {source})", flush=True),
        )
    raise UserError("The verifier died.")  # a signal would have left by KeyboardInterrupt


def _pass_on(args: Namespace, names: tuple[str, ...]) -> list[str]:
    flags = [
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in options.given(args, names).items()
    ]
    return [args.model, *flags]
