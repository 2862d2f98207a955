"""The GPUs that this process may use, found without torch, which would take memory on them."""

import os
import re
import subprocess
from typing import NamedTuple
from xml.etree import ElementTree

_QUERY = ["--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]

USUAL_SHARE = 0.92  # of a GPU. vLLM would take it all, and leave none for a later drafter
WORKING_BYTES = 2 * 2**30  # that a worker may take beyond its weights and its cache


class Gpu(NamedTuple):
    total_bytes: int
    free_bytes: int


_ByNames = dict[tuple[str, str], Gpu]  # an index and a UUID, as CUDA_VISIBLE_DEVICES gives them


def gpu_number(device: str) -> int:
    """Of `cuda` or `cuda:N`."""
    return int(device.partition(":")[2] or 0)


def list_gpus() -> list[Gpu]:
    """In CUDA's order, if they are all alike. Empty when nvidia-smi is missing or cannot tell."""
    try:
        instances = _list_mig_instances()
        gpus = instances or _list_cards()
    except (OSError, ValueError, subprocess.SubprocessError, ElementTree.ParseError):
        return []
    found = list(gpus.values())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found = [
            gpu
            for name in filter(None, map(str.strip, visible.split(",")))
            for (index, uuid), gpu in gpus.items()
            if name == index or uuid.startswith(name)
        ]
    return found[:1] if instances else found  # CUDA gives a process only one instance


def share_for_vllm(gpus: list[Gpu]) -> float:
    """What the fullest of them leaves, with room to grow outside that share."""
    percent = min(100 * (gpu.free_bytes - WORKING_BYTES) // gpu.total_bytes for gpu in gpus)
    return min(USUAL_SHARE, percent / 100)


def _list_cards() -> _ByNames:
    rows = [line.split(", ") for line in _ask(*_QUERY).splitlines()]
    return {(index, uuid): Gpu(*map(_from_mebibytes, sizes)) for index, uuid, *sizes in rows}


def _list_mig_instances() -> _ByNames:
    """Only the listing has their UUIDs, and only the XML report their memory."""
    if not (uuids := re.findall(r"UUID: (MIG-[^)]+)", _ask("-L"))):
        return {}
    cards = ElementTree.fromstring(_ask("-q", "-x")).findall("gpu")
    found = [
        (str(index), Gpu(*(_from_mebibytes(memory.findtext(n, "")) for n in ("total", "free"))))
        for index, card in enumerate(cards)
        for memory in card.findall("mig_devices/mig_device/fb_memory_usage")
    ]
    return {(index, uuid): gpu for uuid, (index, gpu) in zip(uuids, found, strict=True)}


def _from_mebibytes(text: str) -> int:
    return int(text.removesuffix(" MiB")) * 2**20


def _ask(*arguments: str) -> str:
    return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=30)
