"""Rounds whose drafter only puts the states on its device, which is the last GPU."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch

from paradraft.bench import random_models
from paradraft.bench.gpu.cases import ROWS_A_ROUND, Shape, random_states
from paradraft.bench.gpu.isolation import spawn
from paradraft.bench.gpu.table import Case, Table
from paradraft.core.errors import UserError
from paradraft.core.generation import Transport
from paradraft.core.sampling import Sampling
from paradraft.core.settings.engine import Hardware
from paradraft.drafter.local import LocalDrafter
from paradraft.drafter.worker import serving
from paradraft.kernels.backend import Backend
from paradraft.kernels.hardware import open_backend
from paradraft.rpc.tensor_link import identify, why_no_link
from paradraft.speculation.interface import NO_DRAFT, Context, Draft, DraftRequest
from paradraft.speculation.remote.client import RemoteDrafter


def time_transfers(shape: Shape, transport: Transport, backend: Backend, table: Table) -> None:
    states = random_states(shape, "dflash", ROWS_A_ROUND, backend)
    other = f"cuda:{torch.cuda.device_count() - 1}" if states.is_cuda else "cpu"
    obstacle = why_no_link(identify(backend.device), identify(torch.device(other)))
    if transport == "nccl" and obstacle:
        print(f"Transfer by nccl: not timed, since {obstacle}", flush=True)
        return

    def case(drafter: RemoteDrafter, batch: int) -> Case:
        contexts = [Context(i, 0, states, [1] * len(states)) for i in range(batch)]
        requests = [DraftRequest(one, random_models.NUM_DRAFTS, Sampling()) for one in contexts]
        return Case(partial(_draft, drafter, requests), batch * states.nbytes)

    with _idle_worker(shape, other) as address:
        drafter = RemoteDrafter(
            address,
            model="",
            fingerprint=("", ""),
            layers=range(shape["num_hidden_layers"]),
            round_seconds=30,
            transport=transport,
            device=backend.device,
        )
        with closing(drafter):
            drafter.connect()
            if transport == "nccl" and not drafter.has_link:
                raise UserError("The link for nccl could not be set up.")
            table.add({f"Transfer by {transport}": partial(case, drafter)})


def _draft(drafter: RemoteDrafter, requests: Sequence[DraftRequest]) -> None:
    num_misses = drafter.num_misses
    drafter.draft(requests)
    if drafter.num_misses > num_misses:
        raise ConnectionError("The drafter did not answer.")


class _IdleDrafter(LocalDrafter):
    def draft(self, requests: Sequence[DraftRequest]) -> Sequence[Draft]:
        states = torch.cat([request.context.states for request in requests])
        states.to(self.network.backend.device)[0, 0, 0].item()
        return [NO_DRAFT] * len(requests)


@contextmanager
def _idle_worker(shape: Shape, device: str) -> Iterator[str]:
    worker, pipe = spawn(partial(_idle, shape, device))
    try:
        yield pipe.recv()
    finally:
        worker.kill()
        worker.join()


def _idle(shape: Shape, device: str, parent: Connection) -> None:
    backend = open_backend(Hardware(device=device))
    drafter = _IdleDrafter(
        random_models.drafter(shape, "dflash", backend), random_models.RandomModel(shape), backend
    )
    with serving(drafter, "127.0.0.1", 0) as address:
        parent.send(address)
        parent.poll(None)
