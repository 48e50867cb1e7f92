"""Signs that a run's workers are about to be restarted, so that it can save first."""

import time

import ray

from rayjobs.hosts.capacity import Capacity
from rayjobs.job import Job

POLL_SECONDS = 2


class Omens:
    def __init__(self, nodes: list[str]) -> None:
        self.nodes = nodes
        """The node of each worker."""
        self._polled = 0.0
        self._seen: set[str] = set()

    def __call__(self, job: Job) -> str | None:
        """A sign that has not been given before."""
        if time.monotonic() - self._polled < POLL_SECONDS:
            return None
        self._polled = time.monotonic()
        # Ray Train's own call for this is a barrier, and slots do not have it.
        signs = {
            f"node {node[-8:]} is draining"
            for node in ray._private.state.state.get_draining_nodes()
            if node in self.nodes
        }
        resources = job.config.resources
        if len(self.nodes) < (most := resources.worker_range[1]):
            room = min(Capacity.of_cluster().workers_now(resources), most)
            signs |= {f"there is room for {room} workers"} if room > len(self.nodes) else set()
        new, self._seen = signs - self._seen, self._seen | signs
        return min(new, default=None)
