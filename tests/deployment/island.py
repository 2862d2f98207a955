"""A network namespace with only loopback, in which the containers' commands run as processes."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from prometheus_client.parser import text_string_to_metric_families

from support.processes import CHAT, ask, num_accepted, wait_until

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
USER = re.search(r"^USER (.*)", DOCKERFILE, re.MULTILINE)[1]
QUESTION = "A farm has 12 cows and 3 times as many hens. How many animals are there?"

_SET_UP = """ip link set lo up && mount --bind hosts /etc/hosts \
&& mount --bind resolv.conf /etc/resolv.conf && echo up && exec cat"""


@contextmanager
def open_island(folder, names=()):
    """Each name gets an address of its own, which a server bound to 127.0.0.1 does not answer."""
    hosts = [f"127.0.0.{number} {name}\n" for number, name in enumerate(["localhost", *names], 1)]
    (folder / "hosts").write_text("".join(hosts))
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", _SET_UP]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as keeper, ExitStack() as processes:
        assert keeper.stdout.readline() == b"up\n", "needs `unshare`, `mount` and `ip`"
        yield Island(keeper.pid, folder, processes)


class Island:
    def __init__(self, pid, folder, processes):
        self.folder = folder
        self._processes = processes
        self._started = []
        self._enter = ["nsenter", f"--target={pid}", "--user", "--net", "--mount"]
        self._enter += ["--preserve-credentials", "env", f"--chdir={folder}"]

    def start(self, command, variables=None):
        process = subprocess.Popen([*self._enter, *command], env=self._environment(variables))
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        self._started.append(process)
        return process

    def run(self, command, variables=None, **options):
        return subprocess.run(
            [*self._enter, *map(str, command)],
            env=self._environment(variables),
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )

    def output(self, command, variables=None, **options):
        result = self.run(command, variables, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def wait_for(self, command, variables=None):
        def succeeds():
            assert all(process.poll() is None for process in self._started), "a process ended"
            if has_failed := self.run(command, variables).returncode:
                time.sleep(1)  # probes would take the cores from what they wait for
            return not has_failed

        wait_until(succeeds, 200)

    def start_container(self, arguments, variables):
        init, separator, *entrypoint = json.loads(_instruction("ENTRYPOINT"))
        assert (init, separator) == ("tini", "--")
        return self.start([*entrypoint, *arguments], variables)

    def _environment(self, variables):
        """The image's, with its programs and its /models where this machine has them."""
        pairs = shlex.split(_instruction("ENV"))
        here = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "services"),
            "HOME": str(self.folder),
            "HF_HOME": str(self.folder),
            "HF_HUB_CACHE": HF_HUB_CACHE,
        }
        return dict(pair.split("=", 1) for pair in pairs) | here | (variables or {})


def get(url, key=None):
    header = [f"--header=Authorization: Bearer {key}"] if key else []
    return ["wget", "--tries=1", "--no-verbose", "--output-document=-", *header, url]


def assert_serves_with_its_drafter(island, url, key):
    def chat(speculation):
        body = {"messages": ask(QUESTION), "temperature": 0, "max_tokens": 32}
        body |= {"speculation": speculation, "return_metrics": True}
        post = ["--header=Content-Type: application/json", f"--post-data={json.dumps(body)}"]
        return json.loads(island.output([*get(url + CHAT, key), *post]))

    def has_accepted_the_drafters_tokens():
        reply = chat(speculation=True)
        assert reply["choices"] == plain["choices"]
        families = text_string_to_metric_families(island.output(get(f"{url}/metrics")))
        return num_accepted(reply) and any(
            sample.value and sample.labels["source"] == "model"
            for family in families
            for sample in family.samples
            if sample.name == "paradraft:accepted_tokens_total"
        )

    plain = chat(speculation=False)
    wait_until(has_accepted_the_drafters_tokens, 120)  # on a busy machine it may not draft at first
    assert "Authentication Failed" in island.run(get(f"{url}/v1/models")).stderr


def _instruction(name):
    return re.search(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[1]
