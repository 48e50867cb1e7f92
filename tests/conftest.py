import os
import time
from contextlib import contextmanager

import pytest
import torch

from rayjobs import workloads
from rayjobs.config.schema import Resources
from rayjobs.hosts.embedded import embedded_ray

CLUSTER_CPUS = 4

torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "ray_cluster" in item.fixturenames:
            item.add_marker("ray")
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for all tests that need one. Yields what another process needs to join it."""
    with embedded_ray(CLUSTER_CPUS):
        import ray

        yield {name: value for name, value in os.environ.items() if name.startswith("RAY_")} | {
            "RAY_ADDRESS": ray.get_runtime_context().gcs_address
        }


@pytest.fixture(scope="session")
def all_cpus_come_free(ray_cluster):
    import ray

    def within(seconds):
        deadline = time.monotonic() + seconds
        while ray.available_resources().get("CPU", 0) < CLUSTER_CPUS and time.monotonic() < deadline:
            time.sleep(0.2)
        return ray.available_resources().get("CPU", 0) == CLUSTER_CPUS

    return within


@pytest.fixture(scope="session")
def gangs(ray_cluster):
    """Starts `TorchTrainer`s of the given sizes, side by side."""
    from rayjobs.hosts.gang import Gang

    @contextmanager
    def start(*sizes):
        started = [Gang(Resources(workers=size, cpus=1, gpus=0)) for size in sizes]
        try:
            yield dict(zip(sizes, started, strict=True))
        finally:
            for gang in started:
                gang.close(patient=True)

    return start


@pytest.fixture(scope="session")
def starter(tmp_path_factory):
    """A workload's starter project, written once."""
    folder = tmp_path_factory.mktemp("starters")

    def project(name):
        if not (folder / name).exists():
            workloads.write_starter(name, folder / name)
        return folder / name

    return project
