"""The Ray that a command uses: a running cluster if it was pointed at one, or else an embedded one.

Ray is imported and started only when it is first needed.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from rayjobs.config.schema import Config, Resources
from rayjobs.display import Display
from rayjobs.errors import UserError
from rayjobs.hosts.embedded import embedded_ray, usable_cores
from rayjobs.signals import StopRequest

if TYPE_CHECKING:
    from rayjobs.job import Host, Instruction, Job, Report


def inside_job_upload(path: str) -> bool:
    return "/working_dir_files/_ray_pkg_" in path


class _ToLog(logging.Handler):
    def __init__(self, display: Display) -> None:
        super().__init__()
        self.display = display

    def emit(self, record: logging.LogRecord) -> None:
        self.display.record(f"{record.name}: {self.format(record)}")


class Cluster:
    def __init__(self, display: Display, stop: StopRequest, resources: Resources) -> None:
        self.display = display
        self.stop = stop
        self.resources = resources
        self._attached = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.embedded = not self._attached and os.environ.get("RAY_ADDRESS", "local") in ("", "local")
        self._stack = ExitStack()
        self._connected = False
        self.workers_hold_cpus = False

    def connect(self) -> None:
        if self._connected:
            return
        self._connected = True
        self._stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        if self.embedded:
            self._stack.enter_context(self._quiet())
            # More logical CPUs than cores, if need be, so that a laptop can rehearse any number of workers.
            self._stack.enter_context(
                embedded_ray(max(usable_cores(), self.resources.worker_range[0] * (self.resources.cpus or 1)))
            )
        elif not self._attached:
            import ray

            self._stack.enter_context(self._quiet())
            self._stack.callback(ray.shutdown)
            try:
                ray.init(log_to_driver=False, configure_logging=False)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise UserError(
                    f"cannot reach the Ray at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {str(error).splitlines()[0]}"
                ) from None
        self.stop.install()

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Send what Ray says to the run's log."""
        import ray.train  # noqa: F401  # it and the libraries that it imports set their handlers now, and not later

        loggers = [logging.getLogger(each) for each in ("ray", "ray.data", "ray.train", "ray.tune")]
        before = [(logger.handlers, logger.propagate) for logger in loggers]
        for logger in loggers:
            logger.handlers, logger.propagate = [_ToLog(self.display)], False
        try:
            yield
        finally:
            for logger, (handlers, propagate) in zip(loggers, before, strict=True):
                logger.handlers, logger.propagate = handlers, propagate

    def resolve(self, config: Config, *, alone: bool) -> Resources:
        """The config's resources with nothing left open, checked against what the cluster can ever hold."""
        self.connect()
        import ray

        from rayjobs.hosts.capacity import Capacity, describe, worker_needs

        asked, capacity = config.resources, Capacity.of_cluster()
        least, most = asked.worker_range[0], min(asked.worker_range[1], config.batch.lanes)
        gpus = (
            asked.gpus
            if asked.gpus is not None
            else float(bool(asked.accelerator_type) or (self.embedded and "GPU" in ray.cluster_resources()))
        )
        resolved = asked.model_copy(update={"gpus": gpus, "cpus": asked.cpus or 1})
        capacity.require(resolved)
        if self.embedded or not alone:
            least = most = min(most, capacity.workers_at_most(resolved)) if alone else least
        if self.embedded and alone and not asked.cpus:
            resolved.cpus = max(usable_cores() // most, 1)
        resolved.workers = least if least == most else (least, most)
        count = f"{least}" if least == most else f"{least} to {most}"
        where = "this machine" if self.embedded else "the cluster"
        hint = " (set resources.gpus=1 for GPUs)" if asked.gpus is None and not gpus and not self.embedded else ""
        self.display.say(
            f"on {where}: {count} worker(s){'' if alone else ' per trial'}, each with {describe(worker_needs(resolved))}{hint}"
        )
        return resolved

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """`map`, as a Ray Data job."""
        if len(items) < 2:
            yield from map(function, items)
            return
        self.connect()
        from rayjobs.hosts.datasets import map_on_ray

        for done, result in enumerate(map_on_ray(function, items, reserve_cpus=not self.workers_hold_cpus), 1):
            self.display.progress(done, len(items), f"preparing: {done:,}/{len(items):,} parts read")
            yield result

    @contextmanager
    def gang(self, resources: Resources) -> Iterator["Host"]:
        """A host that runs jobs on `TorchTrainer` workers."""
        from rayjobs.hosts.gang import Gang, packed
        from rayjobs.hosts.waiting import Waiting

        gang, waiting = Gang(resources), Waiting(resources, self.display)
        pickled: dict[str, bytes] = {}

        def give_up() -> bool:
            idle = not gang.serving()
            waiting.check(idle=idle)
            return idle and self.stop()

        def host(job: "Job", instruction: "Instruction") -> "Report":
            pickled[job.out] = pickled.get(job.out) or packed(job)
            return gang.line.ask(pickled[job.out], instruction, give_up)

        try:
            yield host
        finally:
            gang.close(wait=not self.embedded)  # an embedded Ray takes its workers with it, and sooner

    def close(self) -> None:
        self._stack.close()
