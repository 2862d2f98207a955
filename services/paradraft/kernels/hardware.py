"""Choosing a backend and a thread count for this machine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import Hardware
from paradraft.kernels.backend import Backend
from paradraft.kernels.cpu.backend import CBackend
from paradraft.kernels.cpu.library import available_instruction_sets
from paradraft.kernels.reference.backend import TorchBackend

log = logging.getLogger(__name__)


def open_backend(hardware: Hardware) -> Backend:
    """Also sets torch's thread count, for the whole process."""
    if hardware.device != "cpu":
        return _open_gpu(hardware)
    available = [*available_instruction_sets(), "torch"]
    kernels = available[0] if hardware.kernels == "auto" else hardware.kernels
    if kernels not in available:
        raise UserError(f"--kernels {kernels} cannot run here. Available: {', '.join(available)}.")
    if kernels != "torch":
        torch.set_num_threads(1)  # its threads would spin on the cores that the kernels need
        return CBackend(kernels, hardware.num_threads)
    if hardware.kernels == "auto":
        log.warning("The C kernels were not built. Reinstall with a C compiler to run much faster.")
    torch.set_num_threads(hardware.num_threads)
    return TorchBackend(torch.device("cpu"), torch.float32)


def _open_gpu(hardware: Hardware) -> Backend:
    index, count = torch.device(hardware.device).index, torch.cuda.device_count()
    if (index or 0) >= count:
        raise UserError(
            f"--device {hardware.device} needs a GPU, and torch finds {count or 'none'}."
        )
    if hardware.kernels not in ("auto", "torch"):
        raise UserError(f"--kernels {hardware.kernels} runs on the CPU, not on --device cuda.")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    torch.cuda.set_device(device)
    if hardware.kernels == "auto":
        if find_spec("triton"):
            from paradraft.kernels.cuda.backend import CudaBackend

            return CudaBackend(device, torch.bfloat16)
        log.warning("Without Triton there are no fused kernels and no CUDA graphs.")
    return TorchBackend(device, torch.bfloat16)


@contextmanager
def loading_on_all_threads(hardware: Hardware) -> Iterator[None]:
    """torch packs the weights, while the kernels' own threads have nothing to do yet."""
    usual = torch.get_num_threads()
    torch.set_num_threads(hardware.num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
