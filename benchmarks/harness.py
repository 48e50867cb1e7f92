"""What the benchmarks share: an engine to time, the batches it trains on, and side-by-side timing."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.flops import count_flops, peak_flops
from rayjobs import starting, workloads
from rayjobs.config.loading import ConfigLike, Overrides, load_config
from rayjobs.data.feed import Feed, fetch_here
from rayjobs.engine.device import autocast, keep_freed_memory, local_device
from rayjobs.engine.engine import Engine, knob_values
from rayjobs.engine.group import Group
from rayjobs.engine.products import fast_products
from rayjobs.engine.recorder import Recorder
from rayjobs.task import Lane, to_device

ON_GPU = torch.cuda.is_available()
"""The step benchmarks then take sizes that suit one."""


@dataclass(frozen=True)
class Row:
    """One figure. A unit ending in `/s` is a rate, where more is better; for any other, less is."""

    name: str
    unit: str
    ours: float
    baseline: float | None = None
    against: str = "plain PyTorch"
    flops: float = 0.0
    """Of a training step: what its matrix products do in a second."""
    peak: float = 0.0
    """The same for one large product."""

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


def _turns(contenders: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for times, contender in zip(seconds, contenders, strict=True):
            start = time.perf_counter()
            contender()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return [times[1:] for times in seconds]


def race(*contenders: Callable[[], object], rounds: int = 5) -> list[float]:
    """Each contender's median seconds. They take turns, after one turn each to warm up."""
    return [statistics.median(times) for times in _turns(contenders, rounds)]


class Update(NamedTuple):
    """One step of a plain loop. `loss` takes the parts of a batch."""

    loss: Callable[..., Tensor]
    optimizer: torch.optim.Optimizer
    clip: float | None = None


def plain_loop(
    updates: Sequence[Update], batches: Sequence[Any], steps: int, dtype: torch.dtype = torch.float32
) -> Callable[[], None]:
    """Each call trains on the next `steps` batches, with the updates in turn."""
    coming = zip(cycle(updates), batches)

    def train() -> None:
        for (loss_of, optimizer, clip), batch in islice(coming, steps):
            parameters = optimizer.param_groups[0]["params"]
            optimizer.zero_grad()
            with autocast(parameters[0].device, dtype):
                loss = loss_of(*batch)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
            optimizer.step()

    return train


def _differentiate(engine: Engine, batches: Sequence[tuple[Any, Lane[Any]]]) -> None:
    """The forward and backward passes of the engine's present phase, without updates."""
    device, learner = engine.group.device, engine.learner
    for turn, (batch, lane) in zip(cycle(engine.phase.turns), batches):
        lane.phase, lane.turn = engine.phase.name, turn
        with autocast(device, learner.gradients.dtype):
            loss = engine.task.loss(learner.model, to_device(batch, device), lane)
        loss.backward(inputs=learner.updaters[turn].parameters)


def race_steps(
    name: str,
    unit: str,
    engine: Engine,
    *,
    baseline: Callable[[], Sequence[Update]],
    convert: Callable[[Any], Any],
    size: Callable[[Any], float],
    steps: int,
    rounds: int = 7,
    others: Callable[[list[Any]], Mapping[str, Callable[[], object]]] = lambda _: {},
) -> list[Row]:
    """The engine beside a plain float32 loop on the same batches, and on a GPU also that loop under bf16 autocast.

    `baseline` builds a new plain model. `convert` turns one of our batches into its own, on the device and before the
    clock starts, and `size` is the units in one of ours. `others` makes more contenders from the converted batches.
    """
    device, batches = engine.group.device, next_batches(engine, steps * (rounds + 1))
    converted = [convert(batch) for batch, _ in batches]
    kinds = {"plain PyTorch": torch.float32} | ({"plain PyTorch, bf16 autocast": torch.bfloat16} if ON_GPU else {})
    loops = {against: plain_loop(baseline(), converted, steps, dtype) for against, dtype in kinds.items()}
    contenders = {**loops, **others(converted)}
    seconds = _turns([lambda: run_steps(engine, steps), *contenders.values()], rounds)
    # Turns hold different batches, so each has its own rate.
    sizes = np.reshape([size(batch) for batch, _ in batches[steps:]], (rounds, steps)).sum(1)
    ours, *theirs = np.median(sizes / seconds, 1).tolist()
    with fast_products(device):
        flops = count_flops(lambda: _differentiate(engine, batches[steps:])) / sizes.sum() * ours
    peak = peak_flops(device, engine.learner.gradients.dtype)
    return [Row(name, unit, ours, *each, flops, peak) for each in zip(theirs, contenders, strict=True)]
