"""Saying what a job waits for, and giving up in the end."""

import time
from collections.abc import Callable

import ray

from rayjobs.config.schema import Resources
from rayjobs.display import Display, duration
from rayjobs.errors import RunFailed
from rayjobs.hosts.capacity import Capacity, describe, worker_needs
from rayjobs.settings import seconds_of

POLL_SECONDS = 3
START_SECONDS = 20
"""How long workers may take to start on a cluster with room, before that counts as waiting."""
REPEAT_SECONDS = 120


class Waiting:
    def __init__(self, resources: Resources, display: Display) -> None:
        self.resources = resources
        self.display = display
        self._polled = time.monotonic()
        self._since: float | None = None
        self._said = -float(REPEAT_SECONDS)

    def check(self, idle: Callable[[], bool]) -> None:
        """Call it often. `idle` says whether the job has no workers."""
        now = time.monotonic()
        if now - self._polled < POLL_SECONDS:
            return
        if not idle() or now - self._polled > 3 * POLL_SECONDS:  # after a gap in the calls, the wait is a new one
            self._polled, self._since = now, None
            return
        self._polled, self._since = now, self._since or now
        wanted, needs = self.resources.worker_range[0], worker_needs(self.resources)
        fitting, free = Capacity.of_cluster().workers_now(self.resources), ray.available_resources()
        request = f"{wanted} worker(s) of {describe(needs)} each"
        if fitting < wanted:
            reason = f"waiting for the cluster to grow: {request}, and {fitting} fit now"
        elif now - self._since > START_SECONDS:
            reason = f"waiting for {request} to start; {describe({name: free.get(name, 0) for name in needs})} is free"
        else:
            return
        if now - self._since > seconds_of(self.resources.wait):
            raise RunFailed(
                f"gave up after {duration(now - self._since)} of {reason}. Raise resources.wait, or ask for less."
            )
        if now - self._said > REPEAT_SECONDS:
            self._said = now
            self.display.say(reason)
