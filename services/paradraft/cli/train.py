"""`paradraft train`."""

import shlex
from argparse import Namespace
from pathlib import Path

from paradraft.cli import options


def define(parser: options.Parser) -> None:
    options.add_model(parser)
    parser.add_argument("--algorithm", choices=["dspark"], default="dspark")
    options.add_prompts(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the drafter")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--minutes",
        type=options.positive_number,
        default=30,
        metavar="N",
        help="the optimiser's time (default: %(default)s)",
    )
    budget.add_argument(
        "--steps", type=options.integer(1), metavar="N", help="the same work on any machine"
    )
    parser.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="keeps answers and hidden states for later runs (default: OUT.data)",
    )
    parser.add_argument(
        "--max-tokens",
        type=options.integer(2),
        default=256,
        metavar="N",
        help="in an answer (default: %(default)s)",
    )
    options.add_hardware(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.training.loop import Budget
    from paradraft.training.pipeline import TrainingJob, train

    job = TrainingJob(
        model=args.model,
        prompt_files=args.prompts,
        out=args.out,
        data_dir=args.data_dir or Path(f"{args.out.resolve()}.data"),
        budget=Budget(args.steps, "steps") if args.steps else Budget(args.minutes, "minutes"),
        max_prompts=args.max_prompts,
        max_tokens=args.max_tokens,
        hardware=options.hardware(args),
    )
    acceptance = train(job)
    print(f"Accepted length on held-out prompts: {1 + sum(acceptance):.2f}")
    print("Acceptance by position:", *(f"{share:.0%}" for share in acceptance))
    command = ["paradraft", "serve", job.model, "--drafter", str(job.out.resolve())]
    print("Serve it with:", shlex.join(command))
