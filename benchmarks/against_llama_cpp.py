"""Runs `paradraft bench` with llama.cpp's server as further contenders, one for each setting.

Arguments that are not listed here go to `paradraft bench`.
"""

import argparse
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import httpx

from paradraft.core.machine import count_cores

NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}"
SETTINGS = {
    "16-bit": "",
    "ngram-2-3": NGRAM.format(2, 3),
    "ngram-3-4": NGRAM.format(3, 4),
    "ngram-4-8": NGRAM.format(4, 8),
    "q8_0": "",
    "q8_0-ngram-3-4": NGRAM.format(3, 4),
}

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--llama-server", required=True, metavar="PATH")
parser.add_argument("--gguf", required=True, metavar="FILE", help="the model in 16 bits")
parser.add_argument("--gguf-q8", metavar="FILE", help="the model in q8_0")
parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=[*SETTINGS])
parser.add_argument("--llama-flags", default="-c 8192 -np 1", help="(default: %(default)s)")
parser.add_argument("--threads", type=int, metavar="N", help="for every server")
args, bench_args = parser.parse_known_args()
if args.threads:
    bench_args += ["--threads", str(args.threads)]
quantized = [setting for setting in args.settings if setting.startswith("q8_0")]
if quantized and not args.gguf_q8:
    parser.error(f"the setting {quantized[0]} needs --gguf-q8")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start(stack: ExitStack, setting: str) -> str:
    """Returns its URL once it is ready."""
    port, model = free_port(), args.gguf_q8 if setting in quantized else args.gguf
    flags = f"--offline --host 127.0.0.1 --port {port} --verbosity 1"
    flags += f" -t {args.threads or count_cores()} {SETTINGS[setting]} {args.llama_flags}"
    command = [args.llama_server, "-m", model, *shlex.split(flags)]
    server = stack.enter_context(subprocess.Popen(command, stdout=sys.stderr))
    stack.callback(server.terminate)
    url = f"http://127.0.0.1:{port}"
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health").is_success:
                return url
        time.sleep(0.2)
    sys.exit(f"This command failed: {shlex.join(command)}")


with ExitStack() as servers:
    for setting in args.settings:
        bench_args += ["--url", start(servers, setting), "--name", f"llama.cpp {setting}"]
    sys.exit(subprocess.call([sys.executable, "-m", "paradraft", "bench", *bench_args]))
