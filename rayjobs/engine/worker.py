"""One worker's side of a host: it takes job after job, and turns errors into reports so that it stays usable."""

import time
from collections.abc import Callable

import torch

from rayjobs.data.feed import Fetch, fetch_here
from rayjobs.engine.device import keep_freed_memory
from rayjobs.engine.engine import Engine
from rayjobs.engine.group import Failure, Group, PeerFailed, WorkerLost
from rayjobs.engine.recorder import Recorder
from rayjobs.errors import RunFailed, UserError, users_traceback
from rayjobs.job import Instruction, Job, Report


class Worker:
    def __init__(self, group: Group, fetch: Fetch = fetch_here) -> None:
        self.group = group
        self.fetch = fetch
        self.engine: Engine | None = None
        self.recorder: Recorder | None = None
        keep_freed_memory()

    def carry_out(self, job: Job, order: Instruction, interrupted: Callable[[], bool] = lambda: False) -> Report:
        """Open the job if it is not the open one, and do as ordered. Errors are raised."""
        try:
            if not self.engine or self.engine.job.out != job.out:
                self._open(job)
            assert self.engine
            deadline = time.monotonic() + order.seconds
            report = self.engine.advance(order.until, lambda: interrupted() or time.monotonic() >= deadline)
        except OSError as error:
            if self.recorder and str(error.filename).startswith(job.out):
                raise self.recorder.cannot_write(error) from None
            raise
        if report.status != "running" or order.release:
            self.close()
        return report

    def obey(self, job: Job, order: Instruction) -> Report:
        """`carry_out`, with an error on any worker reported by all. Only the loss of a worker is raised."""
        try:
            return self.carry_out(job, order)
        except WorkerLost:
            self.close()
            raise
        except PeerFailed as error:
            failure = error.failure
        except Exception as error:
            plain = isinstance(error, UserError | RunFailed)
            failure = Failure(str(error) if plain else users_traceback(error), isinstance(error, UserError))
            self.close()
            self.group.share(failure)
        self.close()
        return Report("failed", error=failure.message, users_error=failure.users)

    def _open(self, job: Job) -> None:
        self.close()
        if cpus := job.config.resources.cpus:
            torch.set_num_threads(cpus)
        if self.group.rank == 0:
            self.recorder = Recorder(job.out, job.config.train.keep)
        self.engine = Engine(job, self.group, self.recorder, self.fetch)

    def close(self) -> None:
        if self.engine:
            self.engine.feed.close()
        if self.recorder:
            self.recorder.close()
        self.engine = self.recorder = None
