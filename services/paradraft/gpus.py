"""The GPUs that this process may use, found without torch, which would take memory on them."""

import os
import subprocess
from typing import NamedTuple

_QUERY = ["--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]

USUAL_SHARE = 0.92  # of a GPU. vLLM would take it all, and leave none for a later drafter
HEADROOM_BYTES = 3 * 2**29  # for what grows later, outside that share


class Gpu(NamedTuple):
    total_bytes: int
    free_bytes: int


def list_gpus() -> list[Gpu]:
    """In CUDA's order, if they are all alike. Empty when nvidia-smi is missing or cannot tell."""
    try:
        table = subprocess.check_output(["nvidia-smi", *_QUERY], text=True, timeout=30)
        rows = [line.split(", ") for line in table.splitlines()]
        gpus = {(i, uuid): Gpu(int(t) * 2**20, int(f) * 2**20) for i, uuid, t, f in rows}
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(gpus.values())
    return [
        gpu
        for name in filter(None, map(str.strip, visible.split(",")))
        for (index, uuid), gpu in gpus.items()
        if name == index or uuid.startswith(name)
    ]


def share_for_vllm(gpus: list[Gpu]) -> float:
    """What the fullest of them leaves."""
    percent = min(100 * (gpu.free_bytes - HEADROOM_BYTES) // gpu.total_bytes for gpu in gpus)
    return min(USUAL_SHARE, percent / 100)
