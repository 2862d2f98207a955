"""Starts a private Ray cluster, or joins one."""

import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import psutil

from paradraft.core.errors import UserError

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes. Nothing is put there

OUTPUT_VARIABLE = "PARADRAFT_WORKER_OUTPUT"
_AGENT_PORTS = (
    "metrics-agent-port",
    "runtime_env_agent_port",
    "dashboard_agent_listen_port",
    "metrics_export_port",
)
_ANYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # so that JSON lines stay JSON
    "RAY_DEDUP_LOGS": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a late call would start a cluster, without these guards
}
_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
    "RAY_worker_niceness": "0",
    "RAY_kill_worker_timeout_milliseconds": "200",  # a frozen one cannot leave by itself
    "RAY_process_group_cleanup_enabled": "1",  # vLLM's processes go with their actor
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Whatever Ray does by the clock takes a core from a step.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
}


@contextmanager
def local_cluster(num_cpus: int) -> Iterator[None]:
    """It contacts nothing outside this machine."""
    assert "ray" not in sys.modules, "Ray reads these settings as it is imported"
    os.environ.update(_ANYWHERE | _LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})
    # Its sockets need a short path.
    folder = tempfile.mkdtemp(prefix="paradraft-", dir="/tmp")
    sweep = ["sh", "-c", 'read _; rm -rf "$0"', folder]  # even if this process is killed
    with (
        subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True),
        ExitStack() as last,
    ):
        # Without this file in its home, Ray asks the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        sizes = {"num_cpus": num_cpus, "object_store_memory": OBJECT_STORE_BYTES}
        inside = f"{folder}/ray"  # Ray opens its own folder to everyone
        os.environ[OUTPUT_VARIABLE] = _forward_output(Path(folder, "output"))
        options = {"include_dashboard": False, "log_to_driver": False, "_temp_dir": inside}
        with _connected(folder, address="local", **options, **sizes):
            try:
                yield
            finally:  # a worker that is still starting would wait half a minute for its cluster
                last.callback(
                    _kill, [p for one in psutil.Process().children() for p in one.children()]
                )


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def _forward_output(path: Path) -> str:
    """What workers write to this pipe goes to our standard error, as Ray's log monitor would."""

    def forward() -> None:
        while text := os.read(pipe, 2**16):
            with suppress(OSError):
                os.write(sys.stderr.fileno(), text)

    os.mkfifo(path, 0o600)
    pipe = os.open(path, os.O_RDWR)  # so that it never ends between two workers
    threading.Thread(target=forward, daemon=True).start()
    return str(path)


@contextmanager
def _without_helpers() -> Iterator[None]:
    """Ray's five Python helpers take 430 MB and seconds to start, and nothing here needs one.

    `ray.init` has no option for that. The raylet insists on two agents, so each is a `cat`,
    which ends when the raylet does. Given their ports, it does not wait for them to listen.
    """
    from ray._private import node, services

    def start_without_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        if Path(command[0]).name == "raylet":
            agents = [f"--{name}_agent_command=sh -c cat" for name in ("dashboard", "runtime_env")]
            command = [*command, *agents, *(f"--{name}=1" for name in _AGENT_PORTS)]
        return start(command, *arguments, **options)

    start = services.start_ray_process
    skip = Mock(return_value=None)
    with (
        patch.multiple(
            node.Node, start_monitor=skip, start_api_server=skip, start_log_monitor=skip
        ),
        patch.object(services, "start_ray_process", start_without_agents),
    ):
        yield


def _in_sessions_of_their_own() -> AbstractContextManager[object]:
    """A SIGTERM to our process group, as `timeout` sends, would end Ray before the drain.

    Only on Linux do its processes die with this one. Elsewhere Ray finds them by their group.
    """
    from ray._private import services

    start = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
    return patch.object(services, "ConsolePopen", start)


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    os.environ.update(_ANYWHERE | dict(os.environ))
    if os.environ["RAY_AUTH_MODE"] != "token":
        raise UserError("--ray-address needs RAY_AUTH_MODE=token: anyone could run code there.")
    if address == "local" or "://" in address:
        raise UserError("--ray-address is `auto`, or the HOST:PORT of a cluster's head.")
    with _connected(str(Path.home()), address=address):
        yield


@contextmanager
def _connected(home: str, **options: Any) -> Iterator[None]:
    log.info("Starting Ray." if options["address"] == "local" else "Joining the Ray cluster.")
    own_handler = signal.getsignal(signal.SIGTERM)
    with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        import ray

        signal.signal(signal.SIGTERM, own_handler)
        try:
            with _without_helpers(), _in_sessions_of_their_own():
                ray.init(logging_level=logging.ERROR, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            reason = f"{error} ({error.__cause__})" if error.__cause__ else error
            raise UserError(f"Ray did not start: {reason}. --no-ray does without it.") from error
        finally:
            signal.signal(signal.SIGTERM, own_handler)  # Ray's would end the workers before a drain
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
