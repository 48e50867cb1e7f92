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
from unittest.mock import patch

from rayjobs.config.schema import Config, Resources
from rayjobs.display import Display
from rayjobs.errors import UserError
from rayjobs.hosts.embedded import embedded_ray, private_environment, usable_cores
from rayjobs.signals import StopRequest

if TYPE_CHECKING:
    from rayjobs.hosts.capacity import Capacity
    from rayjobs.job import Host, Instruction, Job, Report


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
        self.attached = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self.embedded = not self.attached and os.environ.get("RAY_ADDRESS", "local") in ("", "local")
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
            self._stack.enter_context(patch.dict(os.environ, private_environment()))  # before Ray is imported
            self._stack.enter_context(self._quiet())
            # More logical CPUs than cores, if need be, so that a laptop can rehearse any number of workers.
            self._stack.enter_context(
                embedded_ray(max(usable_cores(), self.resources.worker_range[0] * (self.resources.cpus or 1)))
            )
        elif not self.attached:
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
            # A lost node is printed with twenty lines of its raylet's log, whatever `log_to_driver` says.
            with patch(
                "ray._private.worker.print_to_stdstream",
                lambda data, **_: self.display.record("\n".join(data["lines"])),
            ):
                yield
        finally:
            for logger, (handlers, propagate) in zip(loggers, before, strict=True):
                logger.handlers, logger.propagate = handlers, propagate

    def capacity(self) -> "Capacity":
        self.connect()
        from rayjobs.hosts.capacity import Capacity

        return Capacity.of_cluster(with_growth=not self.embedded)

    def check(self, config: Config) -> None:
        """On a cluster, refuse what can never fit before any time goes into the data."""
        if not self.embedded:
            self.capacity().require(config.resources)

    def resolve(self, config: Config, *, alone: bool) -> Resources:
        """The config's resources with nothing left open, checked against what the cluster can ever hold."""
        self.connect()
        import ray

        from rayjobs.hosts.capacity import describe, worker_needs

        asked, capacity = config.resources, self.capacity()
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
            f"on {where}: {count} worker(s){'' if alone else ' per trial'}, "
            f"each with {describe(worker_needs(resolved))}{hint}"
        )
        return resolved

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
        """`map`, as a Ray Data job."""
        if len(items) < 2:
            yield from map(function, items)
            return
        self.connect()
        import ray

        from rayjobs.hosts.datasets import map_on_ray
        from rayjobs.hosts.waiting import Waiting

        one_core = Resources(cpus=1, wait=self.resources.wait)
        self.capacity().require(one_core)
        if not self.workers_hold_cpus and not self.capacity().workers_now(one_core):
            waiting, first = Waiting(one_core, self.display), ray.remote(num_cpus=1)(lambda: None).remote()
            while not ray.wait([first], timeout=0.5)[0]:
                waiting.check(lambda: True)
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
            waiting.check(lambda: not gang.serving())
            return self.stop() and not gang.serving()

        def host(job: "Job", instruction: "Instruction") -> "Report":
            pickled[job.out] = pickled.get(job.out) or packed(job)
            return gang.line.ask(pickled[job.out], instruction, give_up)

        try:
            yield host
        finally:
            gang.close(patient=self.attached)

    def close(self) -> None:
        self._stack.close()
