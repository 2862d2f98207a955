"""Flags that several commands share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from paradraft.cli import values
from paradraft.core.generation import (
    DEFAULT_DRAFT_TIMEOUT_MS,
    MAX_OPEN_SEQUENCES,
    Transport,
)
from paradraft.models.hub import DEFAULT_MODEL

if TYPE_CHECKING:
    from paradraft.kernels.hardware import Hardware

Parser = argparse.ArgumentParser

HARDWARE_FLAGS = ("device", "kernels", "threads")
ENGINE_FLAGS = (
    "max_model_len",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
    "no_enable_prefix_caching",
)
VLLM_FLAGS = ("tensor_parallel_size", "gpu_memory_utilization", "engine_arg")
SPECULATION_FLAGS = (
    "num_speculative_tokens",
    "no_lookup",
    "draft_timeout_ms",
    "draft_sample_method",
    "transport",
)

API_FLAGS = ("served_model_name", "chat_template", "tool_call_parser")

ALGORITHMS = ("eagle3", "peagle", "dflash", "dspark")
DEFAULT_URL = "http://127.0.0.1:8000"
API_KEY_VARIABLE, ADMIN_KEY_VARIABLE = "PARADRAFT_API_KEY", "PARADRAFT_ADMIN_KEY"


def add_model(parser: Parser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a hub id or a folder (default: %(default)s)",
    )


def add_address(parser: Parser, default_port: int) -> None:
    parser.add_argument(
        "--host",
        type=values.not_empty,
        default="127.0.0.1",
        help="to listen on (default: %(default)s)",
    )
    parser.add_argument(
        "--port",
        type=values.integer(0, 65535),
        default=default_port,
        help="0 takes a free one (default: %(default)s)",
    )


def add_api_key(parser: Parser) -> None:
    parser.add_argument(
        "--api-key",
        type=values.not_empty,
        action="append",
        help="the API's bearer token; repeat it for several (default: $PARADRAFT_API_KEY, or none)",
    )


def api_keys(args: argparse.Namespace | None = None) -> list[str]:
    """The variable holds one a line."""
    lines = os.environ.get(API_KEY_VARIABLE, "").splitlines()
    return (args and args.api_key) or list(filter(None, map(str.strip, lines)))


def key_to_send(args: argparse.Namespace | None = None) -> str | None:
    return next(iter(api_keys(args)), None)


def add_api(parser: Parser) -> None:
    add_api_key(parser)
    parser.add_argument(
        "--allowed-origins",
        type=values.origins,
        action="extend",
        default=[],
        metavar="ORIGIN[,...]",
        help="web pages that may call the API, besides those on loopback",
    )
    parser.add_argument(
        "--allowed-hosts",
        type=values.hosts,
        action="extend",
        default=[],
        metavar="NAME[,...]",
        help="names by which clients reach the server, besides its addresses and local names",
    )
    parser.add_argument(
        "--served-model-name",
        type=values.not_empty,
        action="append",
        metavar="NAME",
        help="what clients call the model; repeat it for more names (default: MODEL)",
    )
    add_chat_template(parser)
    parser.add_argument(
        "--tool-call-parser",
        choices=["hermes", "llama3_json"],
        help="how the model writes tool calls (default: as its chat template shows)",
    )


def add_chat_template(parser: Parser) -> None:
    parser.add_argument(
        "--chat-template",
        type=values.template_source,
        metavar="FILE|TEMPLATE",
        help="in Jinja (default: the model's)",
    )


def add_admission(parser: Parser) -> None:
    parser.add_argument(
        "--admin-key",
        type=values.not_empty,
        default=os.environ.get(ADMIN_KEY_VARIABLE) or None,
        help=f"opens /admin to this bearer token (default: ${ADMIN_KEY_VARIABLE}, or closed)",
    )
    parser.add_argument(
        "--max-concurrent-requests",
        type=values.integer(1, 4000),
        default=MAX_OPEN_SEQUENCES,
        metavar="N",
        help="choices that run or wait; more are refused at once (default: %(default)s)",
    )
    _add_seconds(
        parser, "--failover-seconds", 60, "for which requests wait when no replica is left"
    )


def add_drain(parser: Parser) -> None:
    _add_seconds(parser, "--drain-seconds", 30, "that open requests get after SIGTERM")


def add_stall(parser: Parser) -> None:
    _add_seconds(
        parser, "--stall-seconds", 120, "after which a verifier gives up on a step, and exits"
    )


def _add_seconds(parser: Parser, name: str, default: float, meaning: str) -> None:
    help_text = f"{meaning} (default: %(default)s)"
    parser.add_argument(
        name, type=values.positive_number, default=default, metavar="S", help=help_text
    )


def add_prompts(parser: Parser) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="JSON Lines, JSON, CSV, or text with one prompt a line",
    )
    parser.add_argument(
        "--max-prompts", type=values.integer(1), metavar="N", help="from each file (default: all)"
    )
    parser.add_argument(
        "--prompt-column",
        type=values.not_empty,
        metavar="NAME",
        help="the key or column that holds the prompts (default: one of the usual names)",
    )


def add_hardware(parser: Parser, usual_device: str = "cpu") -> None:
    group = parser.add_argument_group("hardware")
    group.add_argument(
        "--device", type=values.device, metavar="cpu|cuda|cuda:N", help=f"(default: {usual_device})"
    )
    group.add_argument(
        "--kernels",
        choices=["auto", "avx512-vnni", "avx512", "avx2", "neon", "portable", "torch"],
        help="(default: auto, the fastest that runs here)",
    )
    group.add_argument("--threads", type=values.integer(1, 1024), help="(default: one a core)")


def add_engine_choice(parser: Parser) -> None:
    parser.add_argument(
        "--engine", choices=["native", "vllm"], help="that runs the model (default: native)"
    )
    group = parser.add_argument_group("with --engine vllm")
    group.add_argument(
        "--tensor-parallel-size", type=values.integer(1, 64), metavar="N", help="GPUs (default: 1)"
    )
    group.add_argument(
        "--gpu-memory-utilization",
        type=values.share,
        metavar="SHARE",
        help="vLLM's, of each GPU (default: 0.92, or what the drafter leaves)",
    )
    group.add_argument(
        "--engine-arg",
        action="append",
        metavar="NAME[=VALUE]",
        help="another of vLLM's engine arguments, such as kv-cache-dtype=fp8; may be repeated",
    )


def add_engine(parser: Parser) -> None:
    add_engine_choice(parser)
    group = parser.add_argument_group("engine", "The defaults are the native engine's.")
    for flag, help_text in {
        "--max-model-len": "most tokens in a prompt and its completion (default: the model's)",
        "--max-num-seqs": "most sequences in a step (default: 64)",
        "--max-num-batched-tokens": "most tokens in a step (default: 384)",
    }.items():
        group.add_argument(flag, type=values.integer(1), metavar="N", help=help_text)
    group.add_argument(
        "--kv-cache-memory-bytes",
        type=values.cache_size,
        metavar="SIZE",
        help="such as 2GiB (default: 0.75 to 4 GiB, to hold a sequence of full length)",
    )
    group.add_argument(
        "--no-enable-prefix-caching",
        action="store_true",
        help="let no request use what another has computed",
    )
    group.add_argument(
        "--enable-prefix-caching",
        action="store_false",
        dest="no_enable_prefix_caching",
        default=False,
        help="(the default)",
    )


def add_speculation(parser: Parser) -> None:
    group = parser.add_argument_group("speculation")
    group.add_argument(
        "--num-speculative-tokens",
        type=values.draft_length,
        metavar="N",
        help="fix the draft length (default: whatever is fastest at the load)",
    )
    group.add_argument(
        "--no-lookup", action="store_true", help="never draft from the request's own text"
    )
    group.add_argument(
        "--draft-timeout-ms",
        type=values.integer(1),
        metavar="N",
        help=f"the deadline of a draft round (default: {DEFAULT_DRAFT_TIMEOUT_MS})",
    )
    group.add_argument(
        "--draft-sample-method",
        choices=["shared-noise", "probabilistic"],
        help="the second is rejection sampling, for requests without a seed (default: the first)",
    )
    group.add_argument(
        "--transport",
        choices=get_args(Transport),
        help="of hidden states (default: auto, a Unix socket where it reaches the drafter)",
    )


def add_drafter_placement(parser: Parser) -> None:
    parser.add_argument(
        "--drafter-in-process",
        action="store_true",
        help="run the drafter inside the verifier: no hop, but its failures are the verifier's",
    )


def given(args: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    """The flags that the user set. The others keep the defaults of whatever owns them."""
    return {name: value for name in names if (value := getattr(args, name))}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def hardware(args: argparse.Namespace) -> "Hardware":
    from paradraft.kernels.hardware import Hardware

    return Hardware(**given(args, HARDWARE_FLAGS))
