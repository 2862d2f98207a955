"""`--learn` where every service is started by itself, as in Compose and the chart."""

import socket
from contextlib import ExitStack

from support.drafters import save_random_drafter
from support.learning import (
    FLAGS,
    accepted_on_unseen,
    learning_of,
    save_learnable_model,
    send_traffic,
    wait_for,
)
from support.processes import TEXT, Server, run_cli, running


def test_plain_processes_learn_and_a_dedicated_trainer_never_waits(tmp_path):
    model = save_learnable_model(tmp_path / "model")
    shared = (model, "--port", 0, "--learn", tmp_path / "learned")
    with ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(running(*arguments))

        poor = save_random_drafter(tmp_path / "poor", model)
        drafter = start("drafter", model, "--port", 0, "--drafter", poor, "--threads", 1)
        verifier = start(
            "verifier", *shared, *FLAGS, "--no-lookup", "--drafter-address", drafter.address
        )
        shared += ("--verifier-address", verifier.address)
        server = Server(start("gateway", *shared))
        assert learning_of(server)["trainer"] == "absent"
        before = accepted_on_unseen(server)
        send_traffic(server, range(100))
        for opt_out in ({"learn": False}, {"store": False}):
            server.post(TEXT, prompt="A secret", max_tokens=20, ignore_eos=True, **opt_out)

        silent = stack.enter_context(socket.create_server(("127.0.0.1", 0)))  # counts as busy
        shared += ("--verifier-address", f"127.0.0.1:{silent.getsockname()[1]}")
        trainer = start("trainer", *shared, "--dedicated", "--threads", 1)
        assert run_cli("probe", "trainer", trainer.address).returncode == 0
        assert "Another trainer" in run_cli("trainer", *shared).stderr
        wait_for(server, version=1)
        assert accepted_on_unseen(server) > 50 + before
        assert learning_of(server)["recorded"]["requests"] == 100
