"""`--learn` where every service is started by itself, with the chart's commands on loopback."""

import os
import socket
import stat
from contextlib import ExitStack

from deployment.chart import LEARNING, containers, render, variables
from support.drafters import save_random_drafter
from support.learning import (
    FLAGS,
    accepted_on_unseen,
    learning_of,
    save_learnable_model,
    send_traffic,
    wait_for,
)
from support.processes import TEXT, Server, parse, run_cli, running


class Pods(ExitStack):
    """The chart's containers, moved to free ports and to a folder that stands for the volume."""

    def __init__(self, objects, volume):
        super().__init__()
        self._objects, self._containers = objects, containers(objects)
        self._moved = {"=/learning/": f"={volume}/"}

    def arguments(self, name):
        return [*self._move(self._containers[name]["args"]), "--host=127.0.0.1", "--port=0"]

    def environment(self, name):
        return os.environ | variables(self._containers[name], self._objects)

    def start(self, name, *extra):
        command = running(*self.arguments(name), *extra, env=self.environment(name))
        process, port = self.enter_context(command), parse(*self._containers[name]["args"]).port
        for host in ("127.0.0.1", "paradraft-workers"):
            self._moved[f"{host}:{port}"] = process.address
        return process

    def start_gateway(self):
        server, key = (
            Server(self.start("gateway")),
            self.environment("gateway")["PARADRAFT_API_KEY"],
        )
        server.http.headers["authorization"] = f"Bearer {key}"
        return server

    def is_live(self, name, **changes):
        _, *probe = self._move(self._containers[name]["livenessProbe"]["exec"]["command"])
        return run_cli(*probe, env=self.environment(name) | changes).returncode == 0

    def _move(self, words):
        for old, new in self._moved.items():
            words = [word.replace(old, new) for word in words]
        return words


def test_the_charts_processes_learn_and_its_trainer_never_waits(tmp_path):
    model = save_learnable_model(tmp_path / "model")
    objects = render(
        model=str(model),
        drafter=str(save_random_drafter(tmp_path / "poor", model)),
        workers={"args": [*map(str, FLAGS), "--no-lookup"]},
        sidecar={"args": ["--threads=1"]},
        learning=LEARNING | {"trainer": {"args": ["--threads=1"]}},
    )
    with Pods(objects, tmp_path) as pods:
        pods.start("drafter")
        pods.start("verifier")
        server = pods.start_gateway()
        assert learning_of(server)["trainer"] == "absent"
        before = accepted_on_unseen(server)
        send_traffic(server, range(100))
        for opt_out in ({"learn": False}, {"store": False}):
            server.post(TEXT, prompt="A secret", max_tokens=20, ignore_eos=True, **opt_out)

        silent = pods.enter_context(socket.create_server(("127.0.0.1", 0)))  # counts as busy
        pods.start("trainer", f"--verifier-address=127.0.0.1:{silent.getsockname()[1]}")
        assert pods.is_live("trainer")
        assert not pods.is_live("trainer", PARADRAFT_WORKER_TOKEN="")
        assert "Another trainer" in run_cli(*pods.arguments("trainer")).stderr
        wait_for(server, version=1)
        assert accepted_on_unseen(server) > 50 + before
        assert learning_of(server)["recorded"]["requests"] == 100
    assert stat.S_IMODE((tmp_path / "learned").stat().st_mode) == 0o700
