"""A Ray of our own for one command, which listens only on loopback and contacts nothing."""

import os
import secrets
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

_SOCKET_ROOM = 20
"""Ray's socket paths add about 85 characters to its folder's, and a socket's path may have 107."""


@cache
def private_environment() -> dict[str, str]:
    """One per process, because Ray reads the token only once."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    bypass = ",".join(
        filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1", "localhost"])
    )
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds to 127.0.0.1 on Linux too
        "RAY_AUTH_MODE": "token",  # other users of the machine can reach loopback
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        "RAY_prestart_worker_first_driver": "0",  # `init` would wait for idle workers that no actor of ours can use
        "RAY_worker_niceness": "0",  # or any other busy program would take nearly all of training's CPU time
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "no_proxy": bypass,
    }


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    """Start Ray with this many logical CPUs, and end it afterwards."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, private_environment()))
        import ray

        short = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _SOCKET_ROOM - 11 else "/tmp"
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="rj", dir=short, ignore_cleanup_errors=True))
        # Ray reads this when it is imported, which a notebook may have done already.
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # If this process is killed, Ray's agents spend a minute trying to report that, and its folder stays.
        ending = ["sh", "-c", 'read _; rm -rf "$0"; kill -KILL 0', folder]
        guard = subprocess.Popen(ending, stdin=subprocess.PIPE, process_group=0)
        stack.callback(guard.communicate, b"\n")
        stack.callback(ray.shutdown)
        # Even with the dashboard off, its process starts and asks cloud metadata addresses where it is.
        # The autoscaler's and the logs' monitors have no work here, and add a second to every exit.
        unwanted: dict[str, Any] = dict.fromkeys(
            ("start_api_server", "start_monitor", "start_log_monitor"), lambda *_, **__: None
        )
        # `timeout` and batch schedulers signal a whole process group, and Ray must outlast that to save a checkpoint.
        apart = partial(ray._private.services.ConsolePopen, process_group=guard.pid)
        with patch.multiple("ray._private.node.Node", **unwanted), patch("ray._private.services.ConsolePopen", apart):
            ray.init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                log_to_driver=False,
                configure_logging=False,
                _temp_dir=folder,
            )
        yield


def usable_cores() -> int:
    from ray._private.utils import get_num_cpus  # knows about container quotas

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(get_num_cpus(override_docker_cpu_warning=True)), allowed) or 1
