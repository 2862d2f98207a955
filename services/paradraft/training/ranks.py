"""The processes that torchrun started for one run. Without torchrun there is just this one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from paradraft.core.errors import UserError

# A rank may wait long for another's answers. When one dies, torchrun ends the others.
PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1
    count_on_this_node: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def wait_for_all(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place."""
        if self.count > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()
            for tensor in tensors:
                tensor /= self.count

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            distributed.broadcast(tensor.detach(), src=0)


def count_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_first_rank() -> bool:
    return count_ranks() == 1 or os.environ.get("RANK") == "0"


@contextmanager
def join_ranks(device_type: str) -> Iterator[Ranks]:
    if count_ranks() == 1:
        yield Ranks(torch.device(device_type))
        return
    if ":" in device_type:
        raise UserError("Under torchrun each rank takes its own GPU. Use --device cuda.")
    device, local_count = torch.device(device_type), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device_type == "cuda":
        if local_count > torch.cuda.device_count():
            raise UserError(
                f"{local_count} ranks need a GPU each; torch finds {torch.cuda.device_count()}."
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=PATIENCE)
    try:
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size(), local_count)
    finally:
        distributed.destroy_process_group()
