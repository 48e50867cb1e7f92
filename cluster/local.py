"""An autoscaling Ray cluster on this machine, to rehearse `ray job submit` before paying for a cloud.

    python cluster/local.py

It runs Ray's real autoscaler, with each node a set of local processes. It listens only on loopback, contacts nothing,
and ends with Ctrl-C.
"""

import argparse
import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rayjobs.hosts.embedded import private_environment

RAY = str(Path(sys.executable).with_name("ray"))
START_SECONDS = 180
OBJECT_STORE_BYTES = 200 << 20


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _autoscaler_config(
    port: int, node_types: dict[str, tuple[int, dict[str, int]]], idle_seconds: float
) -> dict[str, Any]:
    types = {
        name: {
            "resources": resources | {"object_store_memory": OBJECT_STORE_BYTES},
            "node_config": {},
            "min_workers": 0,
            "max_workers": count,
        }
        for name, (count, resources) in node_types.items()
    }
    empty = [
        "initialization_commands",
        "setup_commands",
        "head_setup_commands",
        "worker_setup_commands",
        "head_start_ray_commands",
    ]
    empty += ["worker_start_ray_commands", "cluster_synced_files", "rsync_exclude", "rsync_filter"]
    provider = {"type": "external", "module": "local_nodes.Provider", "gcs_address": f"127.0.0.1:{port}"}
    switches = ["launch_multiple", "use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
    return {key: [] for key in empty} | {
        "cluster_name": "local",
        "max_workers": sum(count for count, _ in node_types.values()),
        "upscaling_speed": 10.0,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": provider | dict.fromkeys(switches, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            **types,
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "file_mounts_sync_continuously": False,
    }


def head_environment(folder: str) -> dict[str, str]:
    """For a private Ray whose home is `folder`. That must hold a `ray_bootstrap_config.yaml`, or Ray asks cloud
    metadata addresses where it is."""
    inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    own = {"HOME": folder, "RAY_TMPDIR": folder, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    return {"HF_HOME": os.path.expanduser("~/.cache/huggingface")} | inherited | private_environment() | own


@contextlib.contextmanager
def ray_process(command: list[str], environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """A `ray start --block`. It is ended by its own process group, never by name, so other Rays are left alone."""
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def local_cluster(
    node_types: dict[str, tuple[int, dict[str, int]]], idle_seconds: float, storage: str
) -> Iterator[dict[str, str]]:
    """Start a head with no CPUs that can grow to `{name: (count, resources)}`. Yields the variables that reach it."""
    with tempfile.TemporaryDirectory(prefix="rj", dir="/tmp", ignore_cleanup_errors=True) as folder:
        port, dashboard, client = free_ports(3)
        config = Path(folder, "ray_bootstrap_config.yaml")
        config.write_text(yaml.safe_dump(_autoscaler_config(port, node_types, idle_seconds)))
        environment = head_environment(folder)
        environment |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAYJOBS_STORAGE": storage}
        paths = [environment.get("PYTHONPATH"), str(Path(__file__).parent)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        command = [
            RAY,
            "start",
            "--head",
            "--block",
            "--num-cpus=0",
            "--num-gpus=0",
            f"--port={port}",
            f"--autoscaling-config={config}",
        ]
        command += [
            f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={client}",
            "--dashboard-agent-listen-port=0",
        ]
        command += ["--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={OBJECT_STORE_BYTES}"]
        log = Path(folder, "head.log")
        with ray_process(command, environment, log) as head:
            deadline = time.monotonic() + START_SECONDS
            while not Path(folder, "ray/ray_current_cluster").exists():
                if head.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
                time.sleep(0.2)
            reach = {
                name: environment[name]
                for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_TMPDIR")
            }
            yield reach | {
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description="An autoscaling Ray cluster on this machine.")
    parser.add_argument("--nodes", type=int, default=2, help="the most worker nodes")
    parser.add_argument("--cpus", type=int, default=1, help="logical CPUs per node")
    parser.add_argument("--gpus", type=int, default=0, help="logical GPUs per node")
    parser.add_argument("--idle-seconds", type=float, default=30, help="how long an idle node stays")
    parser.add_argument("--storage", default=".", help="where a job's relative --out goes")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    nodes = {"worker": (arguments.nodes, {"CPU": arguments.cpus, "GPU": arguments.gpus})}
    with (
        contextlib.suppress(KeyboardInterrupt),
        local_cluster(nodes, arguments.idle_seconds, os.path.abspath(arguments.storage)) as reach,
    ):
        print("# The cluster is up until Ctrl-C. In another terminal:")
        print("export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in reach.items()), flush=True)
        while True:
            time.sleep(60)


if __name__ == "__main__":
    main()
