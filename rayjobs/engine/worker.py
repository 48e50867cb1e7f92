"""One worker's side of a host: it opens job after job, and trains each in stretches."""

import time
from collections.abc import Callable

import torch

from rayjobs import runs
from rayjobs.data.feed import Fetch, fetch_here
from rayjobs.engine.device import keep_freed_memory
from rayjobs.engine.engine import Engine
from rayjobs.engine.group import Group
from rayjobs.engine.recorder import Recorder
from rayjobs.job import Instruction, Job, Report


class Worker:
    def __init__(self, group: Group, fetch: Fetch = fetch_here) -> None:
        self.group = group
        self.fetch = fetch
        self.engine: Engine | None = None
        self.recorder: Recorder | None = None
        self.restarted = False
        """Whether this worker replaces a lost one, which the next job's summary is to count."""
        keep_freed_memory()

    def carry_out(self, job: Job, instruction: Instruction, interrupted: Callable[[], bool] = lambda: False) -> Report:
        try:
            engine = self.engine if self.engine and self.engine.job is job else self._open(job)
            deadline = time.monotonic() + instruction.seconds
            report = engine.advance(instruction.until, lambda: interrupted() or time.monotonic() >= deadline)
        except OSError as error:
            if self.recorder and str(error.filename).startswith(job.out):
                raise self.recorder.cannot_write(error) from None
            raise
        if report.status != "running":
            self.close()
        return report

    def _open(self, job: Job) -> Engine:
        self.close()
        if cpus := job.config.resources.cpus:
            torch.set_num_threads(cpus)
        job.check_visible()
        if self.group.rank == 0:
            self.recorder = recorder = Recorder(job.out, job.config.train.keep)
            if self.restarted:
                runs.update_summary(job.out, {"restarts": runs.read_summary(job.out).get("restarts", 0) + 1})
                recorder.notices.append(
                    f"restarted on {self.group.size} worker(s) from step {recorder.good_step or 0:,}"
                )
                self.restarted = False
        self.engine = Engine(job, self.group, self.recorder, self.fetch)
        return self.engine

    def close(self) -> None:
        if self.engine:
            self.engine.feed.close()
        if self.recorder:
            self.recorder.close()
        self.engine = self.recorder = None
