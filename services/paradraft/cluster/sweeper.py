"""Clears a private cluster away if its owner is killed. Ray's agents would stay for a minute."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def sweeping(folder: str) -> Iterator[None]:
    """For this folder, and for the processes that have been started so far."""
    pids = [str(child.pid) for child in psutil.Process().children(recursive=True)]
    command = [sys.executable, "-P", "-m", __name__, folder, *pids]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _sweep(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))  # which can tell if the id is used again
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _sweep(*sys.argv[1:])
