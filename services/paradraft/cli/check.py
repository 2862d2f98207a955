"""`paradraft check`."""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from paradraft.cli import options, values
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.text.prompt_files import read_numbered_prompts

if TYPE_CHECKING:
    from paradraft.bench.check import Difference

DEFAULT_TEMPERATURE = 0.8
DEFAULT_MAX_MARGIN = 0.25  # two steps of bf16, for a logit between 16 and 32


def define(parser: options.Parser) -> None:
    options.add_prompts(parser)
    parser.add_argument("--url", default=options.DEFAULT_URL, help="(default: %(default)s)")
    options.add_api_key(parser)
    parser.add_argument(
        "--max-tokens", type=values.integer(2), default=64, metavar="N", help="(default: 64)"
    )
    parser.add_argument(
        "--temperature",
        type=values.positive_number,
        metavar="T",
        help=f"each prompt runs greedily, and with a seed at this (default: {DEFAULT_TEMPERATURE})",
    )
    parser.add_argument(
        "--concurrency",
        type=values.concurrency,
        default=8,
        metavar="N",
        help="the load rises and falls between 1 and this (default: %(default)s)",
    )
    parser.add_argument(
        "--max-margin",
        type=values.positive_number,
        metavar="LOGITS",
        help=f"of a near-tie, on a server that is not bit-exact (default: {DEFAULT_MAX_MARGIN})",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from paradraft.bench.check import Case, check
    from paradraft.bench.endpoint import find_contenders

    cases = [
        Case(f"{path}, line {line}, {name}", chat, Sampling(t, seed=line), args.max_tokens)
        for path in args.prompts
        for line, chat in read_numbered_prompts(path, args.prompt_column)[: args.max_prompts]
        for name, t in [("greedy", 0), (f"seed {line}", args.temperature or DEFAULT_TEMPERATURE)]
    ]
    server = find_contenders(args.url, None, options.key_to_send(args))[0]
    if server.speculation is None:
        raise UserError(f"{args.url} is not a Paradraft server.")
    if server.engine == "vllm":  # a margin includes the noise, and vLLM's is its own
        if args.temperature:
            raise UserError("On the vLLM engine only greedy requests are checked.")
        cases = [case for case in cases if case.sampling.is_greedy]
    if server.is_bit_exact and args.max_margin:
        raise UserError("--max-margin is for servers that are not bit-exact, and this one is.")
    tolerance = None if server.is_bit_exact else args.max_margin or DEFAULT_MAX_MARGIN

    num_tokens, num_accepted, differences, changed = check(server, cases, args.concurrency)
    faults = [one for one in differences if not _is_rounding(one, tolerance)]
    for one in differences:
        if one.margin is not None or one in faults:
            print("FAULT" if one in faults else "Near-tie", _describe(one), sep=": ")
    for label in changed:
        print(f"FAULT: {label}: the text changes when no logprobs are asked for.")
    num_texts = sum(one.margin is not None for one in differences)
    print(f"{len(cases)} requests, {num_tokens} tokens, {num_accepted} draft tokens accepted.")
    print(f"{num_texts} differ from plain decoding in their tokens, {len(differences)} in any bit.")
    if faults:
        sys.exit(f"Failed: rounding cannot explain {len(faults)} of them.")
    if changed:
        sys.exit(f"Failed: {len(changed)} of them have another text without logprobs.")
    if not num_accepted:
        sys.exit("Not shown: no draft was accepted, so speculation was not put to the test.")
    if differences:
        drift = max(one.drift for one in differences)
        print(f"Passed: this server is not bit-exact, but no logprob moved by over {drift:.2g}.")
    else:
        print("Passed: every token and logprob is the same, bit for bit.")


def _is_rounding(difference: "Difference", tolerance: float | None) -> bool:
    return tolerance is not None and max(difference.margin or 0, difference.drift) <= tolerance


def _describe(difference: "Difference") -> str:
    label, position, plain, speculative, margin, drift = difference
    change = "has other logprobs"
    if margin is not None:
        change = f"became {speculative!r}, at a logit margin of {margin:.2g}"
    return f"{label}: token {position}, {plain!r}, {change}. Logprobs moved by up to {drift:.2g}."
