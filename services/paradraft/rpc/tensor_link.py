"""Tensors from one process to another by torch.distributed: NCCL between GPUs, gloo on CPUs.

A dead or frozen peer can block any call on a communicator, even its abort. So each link has a
communicator and a thread of its own, and others only wait for futures, with their own deadlines.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store, TCPStore  # which torch.distributed leaves untyped

from paradraft.rpc.security import is_loopback

SET_UP_SECONDS = 30.0
TRANSFER_SECONDS = 10.0
ABORT_SECONDS = 1.0
POLL_SECONDS = 20e-6

_SENDER, _RECEIVER = 0, 1
_PATIENCE = timedelta(seconds=SET_UP_SECONDS)


class _Transfer(NamedTuple):
    tensor: Tensor
    is_written: Any  # a CUDA event, or None
    done: Future[None]
    is_under_way: Future[Any]  # with a CUDA event for its end, or None once it has ended


def identify(device: torch.device) -> str:
    """The same in every process, however it numbers its GPUs."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def why_no_link(one: str, other: str) -> str:
    """For two results of `identify`. Empty if there can be one."""
    if (one == "cpu") != (other == "cpu"):
        return "only one of the workers is on a GPU"
    return "the workers share a GPU, which NCCL does not allow" if one == other != "cpu" else ""


class TensorLink:
    """Its callers have at most one transfer under way. After a failed one it is closed."""

    def __init__(
        self, meet: Callable[[], Store], port: int, rank: int, peer: str, device: torch.device
    ) -> None:
        self.port, self.device = port, device  # of the store, which tells it from other links
        self.num_transfers = 0  # that have finished
        self._rank = rank
        self._is_closed = False
        self._transfers: SimpleQueue[_Transfer | None] = SimpleQueue()
        self.ready = self.transfer(torch.zeros(1, device=device))  # NCCL connects at the first
        self._thread = threading.Thread(target=self._run, args=(meet, peer), daemon=True)
        self._thread.start()

    @classmethod
    def to_receiver(cls, host: str, port: int, device: torch.device) -> Self:
        return cls(lambda: TCPStore(host, port, timeout=_PATIENCE), port, _SENDER, host, device)

    @classmethod
    def from_sender(cls, peer: str, device: torch.device) -> Self:
        """The store would listen on every address by itself."""
        family, host = _address_towards(peer)
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        store = TCPStore(
            host,
            port,
            is_master=True,
            timeout=_PATIENCE,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return cls(lambda: store, port, _RECEIVER, peer, device)

    def transfer(self, tensor: Tensor) -> Future[None]:
        """Sends it, or fills it."""
        return self._queue(tensor).done

    def receive(self, tensor: Tensor) -> Future[None]:
        """Work that follows finds the tensor filled, unless the future fails. Only a GPU waits."""
        transfer = self._queue(tensor)
        if has_come := transfer.is_under_way.result(TRANSFER_SECONDS):
            has_come.wait(torch.cuda.current_stream(self.device))
        return transfer.done

    def close(self) -> None:
        self._is_closed = True
        self._transfers.put(None)
        if self.device.type == "cuda" and self.ready.done():
            self._thread.join(ABORT_SECONDS)  # until then, a stuck kernel could stall the caller's

    def _queue(self, tensor: Tensor) -> _Transfer:
        is_written = (
            torch.cuda.current_stream(self.device).record_event() if tensor.is_cuda else None
        )
        transfer = _Transfer(tensor, is_written, Future(), Future())
        if self._is_closed:
            _fail(transfer, "the link is closed")
        else:
            self._transfers.put(transfer)
        return transfer

    def _run(self, meet: Callable[[], Store], peer: str) -> None:
        group, seconds, is_cuda = None, SET_UP_SECONDS, self.device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self.device)
        # Streams come from a small pool for each priority, and the model's is a normal one.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)) if is_cuda else nullcontext():
            while transfer := self._transfers.get():
                try:
                    group = group or _join(meet(), self._rank, peer, is_cuda=is_cuda)
                    self._move(group, transfer, seconds)
                except (RuntimeError, OSError) as error:
                    self._is_closed = True
                    _fail(transfer, str(error).partition("\n")[0])
                    break
                self.num_transfers += 1
                transfer.done.set_result(None)
                if not is_cuda:
                    transfer.is_under_way.set_result(None)
                seconds = TRANSFER_SECONDS
        if group:
            with suppress(RuntimeError):
                group.abort()

    def _move(self, group: Any, transfer: _Transfer, seconds: float) -> None:
        if transfer.is_written:
            transfer.is_written.wait()  # only this thread's stream does
        start = group.send if self._rank == _SENDER else group.recv
        work = start([transfer.tensor], 1 - self._rank, 0)
        if transfer.is_written:
            work.block_current_stream()
            transfer.is_under_way.set_result(torch.cuda.current_stream().record_event())
        deadline = time.monotonic() + seconds
        while transfer.is_written and not work.is_completed():  # NCCL's wait cannot be called off
            if self._is_closed or time.monotonic() > deadline:
                raise TimeoutError("the other end does not answer")
            time.sleep(POLL_SECONDS)
        work.wait(timedelta(seconds=seconds))


def _fail(transfer: _Transfer, reason: str) -> None:
    for future in (transfer.done, transfer.is_under_way):
        if not future.done():
            future.set_exception(ConnectionError(reason))


def _join(store: Store, rank: int, peer: str, *, is_cuda: bool) -> Any:
    """A group apart from torch's default one, which may be vLLM's."""
    if is_cuda:
        if is_loopback(peer):  # or NCCL would listen on an outward address
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl: Any = distributed.ProcessGroupNCCL
        with _without_watchdog():
            return nccl(store, rank, 2, nccl.Options(is_high_priority_stream=True))
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=_address_towards(peer)[1])]
    options._timeout = _PATIENCE
    return gloo(store, rank, 2, options)


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """For groups made meanwhile. A watchdog ends the whole process when its group fails."""
    name = "TORCH_NCCL_BLOCKING_WAIT"
    before, os.environ[name] = os.environ.get(name, "0"), "1"
    try:
        yield
    finally:
        os.environ[name] = before


def _address_towards(peer: str) -> tuple[socket.AddressFamily, str]:
    family, *_, address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # which sends nothing
        return family, probe.getsockname()[0]
