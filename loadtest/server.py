"""A `paradraft serve` that lasts as long as a test."""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

STOP_SECONDS = 45  # longer than a drain


@dataclass(frozen=True)
class Server:
    url: str
    admin_key: str
    process: psutil.Process


@contextmanager
def serving(flags: Sequence[str], folder: Path) -> Iterator[Server]:
    log = folder / "server.log"
    admin_key = secrets.token_hex(16)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server ends too
    print(f"Starting a server. Its log is {log}")
    with log.open("w") as output:
        child = subprocess.Popen(
            [sys.executable, "-m", "paradraft", "serve", "--port=0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "PARADRAFT_ADMIN_KEY": admin_key},
        )
    process = psutil.Process(child.pid)
    try:
        yield Server(_wait_for_url(child, log), admin_key, process)
    finally:
        _stop(child, process)


def _wait_for_url(child: subprocess.Popen[bytes], log: Path) -> str:
    while child.poll() is None:
        if banner := re.search(r"Serving .* at (http://\S+)/v1", log.read_text(errors="replace")):
            return banner[1]
        time.sleep(0.2)
    print(f"The server did not start:\n{log.read_text(errors='replace')[-2000:]}", file=sys.stderr)
    sys.exit(2)


def _stop(child: subprocess.Popen[bytes], process: psutil.Process) -> None:
    if child.poll() is not None:
        return
    tree = [process, *process.children(recursive=True)]
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(STOP_SECONDS)
    for member in tree:  # a frozen worker cannot leave by itself
        with suppress(psutil.NoSuchProcess):
            member.kill()
    child.wait()
