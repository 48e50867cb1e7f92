"""One worker's side of a host: it opens job after job, and trains each in stretches."""

import socket
import time
from collections.abc import Callable
from typing import Any

import torch

from rayjobs import runs
from rayjobs.data.feed import Fetch, fetch_here
from rayjobs.engine.device import keep_freed_memory
from rayjobs.engine.engine import Engine
from rayjobs.engine.group import Group
from rayjobs.engine.products import fast_products
from rayjobs.engine.recorder import Recorder
from rayjobs.job import Instruction, Job, Report, stuck_at


class Worker:
    def __init__(self, group: Group, fetch: Fetch = fetch_here) -> None:
        self.group = group
        self.fetch = fetch
        self.engine: Engine | None = None
        self.recorder: Recorder | None = None
        self.node = socket.gethostname()
        self.restarted = False
        """Whether this worker replaces a lost one, which the next job's summary is to count."""
        keep_freed_memory()

    def carry_out(self, job: Job, instruction: Instruction, interrupted: Callable[[], bool] = lambda: False) -> Report:
        try:
            engine = self.engine if self.engine and self.engine.job is job else self._open(job)
            if self.recorder:
                self.recorder.hold()
            deadline = time.monotonic() + instruction.seconds
            with fast_products(self.group.device):
                report = engine.advance(instruction.until, lambda: interrupted() or time.monotonic() >= deadline)
        except OSError as error:
            if self.recorder and str(error.filename).startswith(job.out):
                raise self.recorder.cannot_write(error) from None
            raise
        if report.status != "running":
            self.close()
        elif self.recorder and report.step >= instruction.until:
            self.recorder.release()
        return report

    def _open(self, job: Job) -> Engine:
        self.close()
        if cpus := job.config.resources.cpus:
            torch.set_num_threads(cpus)
        job.check_visible(self.node)
        nodes = self.group.share(self.node)
        if self.group.rank == 0:
            self.recorder = Recorder(job.out, job.config.train.keep)
            self._announce(job, self.recorder, nodes)
        self.engine = Engine(job, self.group, self.recorder, self.fetch)
        return self.engine

    def _announce(self, job: Job, recorder: Recorder, nodes: list[str]) -> None:
        changes: dict[str, Any] = {"nodes": nodes}
        if job.config.resources.gpus and self.group.device.type == "cpu":
            recorder.notices.append("a GPU is reserved, but torch sees no CUDA device, so the CPU is training")
        if self.restarted:
            self.restarted, step, summary = False, recorder.good_step or 0, runs.read_summary(job.out)
            stuck = stuck_at(step, summary.get("stuck"), job.config.resources.restarts)
            changes |= {"restarts": summary.get("restarts", 0) + 1, "stuck": stuck}
            recorder.notices.append(f"restarted on {self.group.size} worker(s) from step {step:,}")
        runs.update_summary(job.out, changes)

    def close(self) -> None:
        if self.engine:
            self.engine.feed.close()
        if self.recorder:
            self.recorder.close()
        self.engine = self.recorder = None
