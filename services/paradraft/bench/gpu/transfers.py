"""A round with a drafter in another process, beside the same round in this one."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

from paradraft.bench import random_models
from paradraft.bench.gpu.cases import SAMPLINGS, RoundCases, Shape
from paradraft.bench.gpu.isolation import spawn
from paradraft.bench.gpu.table import Table
from paradraft.core.errors import UserError
from paradraft.core.generation import Transport
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.worker import serving
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend
from paradraft.speculation.interface import Drafter
from paradraft.speculation.remote.client import RemoteDrafter

WAYS: tuple[Transport, ...] = ("ipc", "nccl", "grpc")
MAX_LAYERS = 1000


def time_hop(shape: Shape, way: Transport, context: int, backend: Backend, table: Table) -> None:
    """NCCL's drafter takes the second GPU, and the others share the first."""
    device = backend.device.type
    if way == "nccl" and device == "cuda":
        if torch.cuda.device_count() < 2:
            print("Round by nccl: not timed, since that needs two GPUs", flush=True)
            return
        device = "cuda:1"
    with drafter_worker(shape, device) as address, connect(address, way, backend.device) as remote:
        local = random_models.local_drafter(shape, "dflash", backend)
        drafters: dict[str, Drafter] = {
            f"Round by {way}": remote,
            f"  in one process, timed beside {way}": local,
        }
        table.add(
            {
                name: partial(
                    RoundCases(drafter, local.config, context, backend, table).make,
                    SAMPLINGS["greedy"],
                )
                for name, drafter in drafters.items()
            }
        )


@contextmanager
def drafter_worker(shape: Shape, device: str) -> Iterator[str]:
    """A DFlash with random weights. Gives its address."""
    worker, pipe = spawn(partial(_serve, shape, device))
    try:
        yield pipe.recv()
    finally:
        worker.kill()
        worker.join()


@contextmanager
def connect(address: str, way: Transport, device: torch.device) -> Iterator[RemoteDrafter]:
    """It is an error if the states would take another way."""
    drafter = RemoteDrafter(
        address,
        model="",
        fingerprint=("", ""),
        layers=range(MAX_LAYERS),
        round_seconds=30,
        transport=way,
        device=device,
    )
    with closing(drafter):
        drafter.connect()
        if drafter.way != way:
            raise UserError(f"Hidden states cannot go by {way}.")
        yield drafter


def _serve(shape: Shape, device: str, parent: Connection) -> None:
    drafter = random_models.local_drafter(shape, "dflash", open_backend(Hardware(device=device)))
    with serving(drafter, "127.0.0.1", 0) as address:
        parent.send(address)
        parent.poll(None)
