"""Checks of what the machine has. Each says what it found, or raises what is wrong."""

import shutil
import subprocess
from importlib.metadata import entry_points
from importlib.util import find_spec

import psutil
import torch

from paradraft.core.errors import UserError
from paradraft.verifier.vllm.releases import check_release

GIB = 2**30
OLDEST_CAPABILITY = (8, 0)  # with bf16
MIN_FREE_BYTES = 4 * GIB  # the working memory of a verifier and a drafter
MIN_SHARED_BYTES = GIB


def check_driver(device: str) -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        version = subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError) as error:
        raise UserError(f"nvidia-smi does not answer: {error}") from error
    if not torch.version.cuda:
        raise UserError(f"The driver is {version}, but torch {torch.__version__} has no CUDA.")
    torch.cuda.init()  # its error says if the driver is too old
    return f"{version}, with torch {torch.__version__} for CUDA {torch.version.cuda}"


def check_cards(device: str) -> str:
    names = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        if (card.major, card.minor) < OLDEST_CAPABILITY:
            raise UserError(f"cuda:{index} is a {card.name}, which has no bf16.")
        torch.ones(1, device=index).item()
        names.append(f"cuda:{index} is a {card.name}")
    return ", ".join(names)


def check_memory(device: str) -> str:
    if device == "cpu":
        return f"{psutil.virtual_memory().available / GIB:.1f} GiB are free"
    found = []
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        found.append(f"cuda:{index} has {free / GIB:.1f} of {total / GIB:.1f} GiB free")
        if free < MIN_FREE_BYTES:
            raise UserError(f"{found[-1]}.")
    return ", ".join(found)


def check_shared_memory(device: str) -> str:
    free = shutil.disk_usage("/dev/shm").free
    if free < MIN_SHARED_BYTES:
        raise UserError(f"/dev/shm has {free // 2**20} MiB free, and NCCL, vLLM and Ray use it.")
    return f"{free / GIB:.1f} GiB are free"


def check_vllm(device: str) -> str | None:
    if not find_spec("vllm"):
        return None
    release = check_release()
    for plugin in entry_points(group="vllm.general_plugins", name="paradraft"):
        plugin.load()()
        return f"{release}, and it loads the plugin"
    raise UserError("vLLM cannot find the plugin, since Paradraft is not installed beside it.")
