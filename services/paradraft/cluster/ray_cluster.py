"""Starts a private Ray cluster, or joins one."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paradraft.cluster.sweeper import sweeping
from paradraft.core.errors import UserError

OBJECT_STORE_BYTES = 80 * 2**20  # about the least that Ray takes. Nothing is put there

_ANYWHERE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # so that JSON lines stay JSON
    "RAY_DEDUP_LOGS": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AUTH_MODE": "token",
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
    home = tempfile.TemporaryDirectory(prefix="paradraft-", dir="/tmp", ignore_cleanup_errors=True)
    with home as folder, ExitStack() as afterwards:
        # Without this file in its home, Ray asks the clouds' metadata services where it is.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        sizes = {"num_cpus": num_cpus, "object_store_memory": OBJECT_STORE_BYTES}
        inside = f"{folder}/ray"  # Ray opens its own folder to everyone
        with _connected(
            folder, address="local", include_dashboard=False, _temp_dir=inside, **sizes
        ):
            afterwards.enter_context(sweeping(folder))
            yield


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
    own_handler = signal.getsignal(signal.SIGTERM)
    with _environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
        import ray

        signal.signal(signal.SIGTERM, own_handler)
        try:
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
