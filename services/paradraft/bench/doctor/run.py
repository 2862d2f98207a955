"""The checks in order, with what to do about each. One that crashes or hangs stops no other."""

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from paradraft.bench.doctor import machine, serving
from paradraft.bench.gpu.isolation import Isolated

SECONDS_FOR_A_CHECK = 180  # the first kernels must be compiled
NAME_WIDTH, STATUS_WIDTH, WIDTH = 16, 9, 100


class Check(NamedTuple):
    name: str
    run: Callable[[str], str | None]  # on a device. None if it does not apply
    advice: str
    why_skipped: str = ""
    is_needed_later: bool = False


GPU_CHECKS = [
    Check(
        "Driver",
        machine.check_driver,
        "Install NVIDIA's driver, and a torch for a CUDA that it supports. Give a container "
        "`--gpus all`, and a pod the resource nvidia.com/gpu. Without a GPU, add `--device cpu`.",
        is_needed_later=True,
    ),
    Check(
        "Cards",
        machine.check_cards,
        "Paradraft needs an Ampere card or a later one. Hide others with CUDA_VISIBLE_DEVICES. If "
        "a card is busy, `nvidia-smi -q -d COMPUTE` must show the default mode.",
    ),
    Check(
        "/dev/shm",
        machine.check_shared_memory,
        "Give a container `--shm-size 8g`, and a pod an emptyDir there with `medium: Memory`.",
    ),
]
CHECKS = [
    Check(
        "Memory",
        machine.check_memory,
        "`nvidia-smi` shows who holds it. End those processes, or hide that card with "
        "CUDA_VISIBLE_DEVICES.",
    ),
    Check(
        "vLLM",
        machine.check_vllm,
        "Only `--engine vllm` needs it. Install both in one environment.",
        "it is not installed, and only --engine vllm needs it",
    ),
    Check(
        "Kernels",
        serving.check_kernels,
        "Install a C compiler and Python's headers, and then Paradraft again. A GPU needs Triton "
        "too, which comes with torch. Until this passes, serve with `--kernels torch`.",
    ),
    Check(
        "A drafted step",
        serving.check_drafted_step,
        "Serve with `--kernels torch`, or else `--drafter lookup`, and report this output.",
    ),
    Check(
        "IPC",
        serving.check_ipc,
        "Workers that share a GPU need one user, one /dev/shm and one network namespace. WSL and "
        "`expandable_segments` in PYTORCH_CUDA_ALLOC_CONF can rule it out. `--transport grpc` "
        "works without it, but is slower.",
    ),
    Check(
        "NCCL",
        serving.check_nccl,
        "Run this again with NCCL_DEBUG=INFO. If it hangs, try NCCL_P2P_DISABLE=1, which often "
        "means that the PCIe switches have ACS on. `--transport grpc` works without it, "
        "but is slower.",
        "it needs two GPUs",
    ),
]


def list_checks(device: str) -> list[Check]:
    return CHECKS if device == "cpu" else [*GPU_CHECKS, *CHECKS]


def run_checks(checks: Sequence[Check], device: str) -> bool:
    """False if one failed."""
    is_sound = True
    with Isolated() as process:
        for check in checks:
            found, failure = process.call(partial(check.run, device), SECONDS_FOR_A_CHECK)
            if not failure:
                _show(check.name, "ok" if found else "skipped", found or check.why_skipped)
                continue
            is_sound = False
            _show(check.name, "FAILED", failure)
            _show("", "", check.advice)
            if check.is_needed_later:
                print("The other checks need that.")
                break
    return is_sound


def _show(name: str, status: str, text: str) -> None:
    start = f"{name:<{NAME_WIDTH}}{status:<{STATUS_WIDTH}}"
    wrapper = textwrap.TextWrapper(WIDTH, start, " " * len(start), break_on_hyphens=False)
    print(wrapper.fill(text), flush=True)
