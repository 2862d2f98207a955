"""Starts `paradraft serve` for the benchmarks that measure it."""

import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack

import psutil


def start_server(
    stack: ExitStack, *flags: str, env: Mapping[str, str] | None = None
) -> tuple[psutil.Popen, str]:
    """With its URL."""
    command = [sys.executable, "-m", "paradraft", "serve", "--port=0", *flags]
    process = stack.enter_context(psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=env))
    stack.callback(process.terminate)
    if not (url := re.search(r"http://[\d.:]+", process.stdout.readline())):
        sys.exit("The server did not start.")
    return process, url[0]
