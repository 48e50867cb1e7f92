"""A private cluster that does not grow by itself: a head with no CPUs, and nodes that the caller adds."""

import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from cluster.local import RAY, free_ports, head_environment, ray_process

# `ray start --address` refuses to add a node to a cluster that is held to loopback.
JOIN = """
import signal, sys
from ray._private import node, parameter
ports = dict(min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
sizes = dict(num_cpus=int(sys.argv[2]), num_gpus=0, object_store_memory=100 << 20)
joined = node.Node(parameter.RayParams(gcs_address=sys.argv[1], **sizes, **ports), head=False, spawn_reaper=False)
print("Ray runtime started", flush=True)
signal.pause()
"""
# Between nodes, torch's rendezvous looks its peers' names up. No query is to leave the machine.
QUIET = {"RES_OPTIONS": "attempts:0", "AWS_EC2_METADATA_DISABLED": "true"}


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError):
            if found := condition():
                return found
        assert time.monotonic() < deadline
        time.sleep(0.3)


@contextmanager
def fixed_cluster(variables):
    """Yields Ray's folder, the variables that reach the cluster, and a context manager that adds a node."""
    with tempfile.TemporaryDirectory(prefix="rj", dir="/tmp", ignore_cleanup_errors=True) as name:
        folder, (port, client) = Path(name), free_ports(2)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        settings = head_environment(name) | QUIET | variables
        head = [RAY, "start", "--head", "--block", "--num-cpus=0", "--include-dashboard=false", f"--port={port}"]
        head += [f"--ray-client-server-port={client}", "--dashboard-agent-listen-port=0"]
        head += ["--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={100 << 20}"]

        @contextmanager
        def node(name, cpus, prefix=()):
            line = [*prefix, sys.executable, "-c", JOIN, f"127.0.0.1:{port}", str(cpus)]
            with ray_process(line, settings, log := folder / f"{name}.log") as process:
                until(lambda: process.poll() is not None or "Ray runtime started" in log.read_text())
                assert process.poll() is None, log.read_text()
                yield process

        with ray_process(head, settings, folder / "head.log"):
            until((folder / "ray/ray_current_cluster").exists)
            reach = {name: value for name, value in settings.items() if name.startswith(("RAY_", "GLOO_"))}
            yield folder, reach | QUIET | variables | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, node
