"""What the benchmarks share: an engine to time, the batches it trains on, and side-by-side timing."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rayjobs import starting, workloads
from rayjobs.config.loading import ConfigLike, Overrides, load_config
from rayjobs.data.feed import Feed, fetch_here
from rayjobs.engine.device import keep_freed_memory, local_device
from rayjobs.engine.engine import Engine, knob_values
from rayjobs.engine.group import Group
from rayjobs.engine.products import fast_products
from rayjobs.engine.recorder import Recorder
from rayjobs.task import Lane


@dataclass(frozen=True)
class Row:
    """One figure. A unit ending in `/s` is a rate, where more is better; for any other, less is."""

    name: str
    unit: str
    ours: float
    baseline: float | None = None
    against: str = "plain PyTorch"

    @property
    def ratio(self) -> float | None:
        if self.baseline is None:
            return None
        return self.ours / self.baseline if self.unit.endswith("/s") else self.baseline / self.ours


@contextmanager
def starter(workload: str) -> Iterator[Path]:
    """A workload's starter project, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_starter(workload, Path(folder))
        yield Path(folder)


@contextmanager
def engine_for(config: ConfigLike, overrides: Overrides = ()) -> Iterator[Engine]:
    """An engine as `train` would run it, writing its metrics to a temporary run folder.

    The allocator setting that rayjobs makes holds for the whole process, so baselines gain from it too.
    """
    keep_freed_memory()
    loaded = load_config(config, overrides)
    with tempfile.TemporaryDirectory() as folder:
        prepared = starting.prepare(starting.checked_preparation(loaded, f"{folder}/cache"), map)
        job, _ = starting.open_run(loaded, f"{folder}/run", prepared, resuming=False)
        with closing(Recorder(job.out, 1)) as recorder:
            yield Engine(job, Group(local_device(None)), recorder)


def run_steps(engine: Engine, steps: int) -> None:
    """Train on through the whole loop: planning, batching, the step and logging. Give the config a long run and a
    large `train.eval_every`, so that no evaluation or checkpoint falls within."""
    last = engine.progress.step + steps
    with fast_products(engine.group.device):
        engine.advance(engine.job.steps, lambda: engine.progress.step >= last)


def next_batches(engine: Engine, steps: int) -> list[tuple[Any, Lane[Any]]]:
    """The batches of the engine's next steps, one per lane, for a baseline to train on. The engine does not move."""
    planner, batches = engine.planner.fork(), []
    feed = Feed(planner, engine.lanes, engine.job.steps, fetch_here)
    for _ in range(steps):
        knobs = knob_values(engine.config.curriculum, engine.task, planner.position.step, planner.epoch)
        for deal in planner.next_step():
            if records := feed.records(deal):
                step = planner.position.step
                lane = Lane(engine.config.sources[deal.source], "train", np.random.default_rng(step), step, knobs)
                batches.append((engine.task.collate(records, lane), lane))
    return batches


def race(*contenders: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each contender's median seconds. They take turns, after one turn each to warm up."""
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for times, contender in zip(seconds, contenders, strict=True):
            start = time.perf_counter()
            contender()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]
