"""`paradraft serve`: the gateway in this process, and each worker in a child."""

from argparse import Namespace
from contextlib import ExitStack

from paradraft.cli import options, services, workers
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
    options.add_address(parser, services.GATEWAY_PORT)
    options.add_api(parser)
    options.add_speculation(parser)
    options.add_engine(parser)
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    source = args.drafter or (BUNDLED if args.model == DEFAULT_MODEL else "lookup")
    workers.check_source(args, source)
    gateway = services.open_gateway(args)

    with ExitStack() as children:
        flags = options.given(args, workers.FLAGS + options.ENGINE_FLAGS)
        verifier = workers.start_verifier(children, args.model, source, flags)
        verifier_address = verifier.wait_for_address()
        verifier.on_death(lambda _: gateway.stop())
        gateway.run(
            verifier_address,
            lambda url: print(f"Serving {args.model} at {url}/v1 (drafter: {source})", flush=True),
        )
    raise UserError("The verifier died.")  # a signal would have left by KeyboardInterrupt
