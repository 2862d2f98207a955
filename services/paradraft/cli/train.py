"""`paradraft train`."""

import shlex
from argparse import Namespace
from pathlib import Path

from paradraft.cli import engines, options, values, workers
from paradraft.models import open_model

_SHAPE_FLAGS = ("algorithm", "num_speculative_tokens", "num_layers", "draft_vocab_size")


def define(parser: options.Parser) -> None:
    options.add_model(parser)
    options.add_prompts(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the drafter")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--minutes",
        type=values.positive_number,
        default=30,
        metavar="N",
        help="the optimiser's time (default: %(default)s)",
    )
    budget.add_argument(
        "--steps", type=values.integer(1), metavar="N", help="the same work on any machine"
    )
    _define_drafter(parser)
    _define_data(parser)
    options.add_engine_choice(parser)
    options.add_hardware(parser, usual_device="cuda when there is a GPU")
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    import torch

    from paradraft.training.loop import Budget
    from paradraft.training.pipeline import TrainingJob, train

    engines.check_flags(args, native_only=("quantize_answers",))
    if not args.device and args.kernels in (None, "auto", "torch") and torch.cuda.is_available():
        args.device = "cuda"
    job = TrainingJob(
        model=open_model(args.model),
        prompt_files=args.prompts,
        out=args.out,
        shape=options.given(args, _SHAPE_FLAGS),
        init=args.init,
        budget=Budget(args.steps, "steps") if args.steps else Budget(args.minutes, "minutes"),
        data_dir=args.data_dir or Path(f"{args.out.resolve()}.data"),
        max_disk_bytes=args.max_disk,
        max_prompts=args.max_prompts,
        prompt_column=args.prompt_column,
        max_tokens=args.max_tokens,
        quantize_answers=args.quantize_answers,
        hardware=options.hardware(args),
        vllm=engines.vllm_settings(args) if args.engine == "vllm" else None,
    )
    if (report := train(job)) is None:
        return
    acceptance, fit = report
    print(f"Accepted length on held-out prompts: {1 + sum(acceptance):.2f}")
    print("Acceptance by position:", *(f"{share:.0%}" for share in acceptance))
    if fit:
        print(f"Error of its confidences: {fit.error_after:.1%}, from {fit.error_before:.1%} raw")
    reuse = ["--data-dir", str(job.data_dir.resolve()), "--max-tokens", str(job.max_tokens)]
    print("Reuse its answers with:", shlex.join(reuse))
    command = ["paradraft", "serve", job.model.name, "--drafter", str(job.out.resolve())]
    if job.vllm:
        command += workers.spell(options.given(args, ("engine", *options.VLLM_FLAGS)))
    elif job.hardware.device != "cpu":
        command += ["--device", job.hardware.device]
    print("Serve it with:", shlex.join(command))


def _define_drafter(parser: options.Parser) -> None:
    group = parser.add_argument_group("drafter")
    group.add_argument("--algorithm", choices=options.ALGORITHMS, help="(default: dspark)")
    group.add_argument(
        "--init", metavar="DIR|HUB_ID|bundled", help="a drafter to go on from, whose shape is kept"
    )
    group.add_argument(
        "--num-speculative-tokens",
        type=values.draft_length,
        metavar="N",
        help="drafts a round (default: 4)",
    )
    group.add_argument(
        "--num-layers", type=values.integer(1, 16), metavar="N", help="(default: 2; 1 for eagle3)"
    )
    group.add_argument(
        "--draft-vocab-size",
        type=values.integer(2),
        metavar="N",
        help="how many of the commonest tokens it can draft (default: 4096)",
    )


def _define_data(parser: options.Parser) -> None:
    group = parser.add_argument_group("answers")
    group.add_argument(
        "--data-dir",
        type=Path,
        metavar="DIR",
        help="keeps answers and hidden states, for any run to share (default: OUT.data)",
    )
    group.add_argument(
        "--max-disk",
        type=values.byte_size,
        metavar="SIZE",
        help="for hidden states, such as 20GB; the rest are recomputed (default: half of what is "
        "free)",
    )
    group.add_argument(
        "--max-tokens",
        type=values.integer(2),
        default=256,
        metavar="N",
        help="in an answer (default: %(default)s)",
    )
    group.add_argument(
        "--quantize-answers",
        action="store_true",
        help="answer sooner on a CPU, with the model's layers rounded to 8 bits",
    )
