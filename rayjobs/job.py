"""What a host hands the engine, and what it hears back."""

import math
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rayjobs import runs, storage
from rayjobs.config.schema import Config
from rayjobs.config.stages import Stages
from rayjobs.data.curves import Curve, peak_of
from rayjobs.data.ordering import Order
from rayjobs.data.planner import Planner
from rayjobs.data.randomness import key_of
from rayjobs.data.store import MANIFEST, Store
from rayjobs.errors import RunFailed, UserError

Blame = Literal["input", "storage", "run"]


class CannotWrite(RunFailed):
    """The run's storage is full or out of reach."""


def blame_for(error: BaseException) -> Blame:
    return "input" if isinstance(error, UserError) else "storage" if isinstance(error, CannotWrite) else "run"


def stuck_at(step: int, before: Sequence[int] | None, restarts: int) -> tuple[int, int]:
    """Count a loss of workers whose last checkpoint is at `step`. Returns that step and its count, to pass next time.

    Only losses that get no further count against `restarts`, so spot machines may come and go for ever.
    """
    times = before[1] + 1 if before and before[0] == step else 1
    if times > restarts:
        remedy = "They may be running out of memory; if machines come and go, lower train.save_every"
        raise RunFailed(f"the workers were lost {times} time(s) after the checkpoint at step {step:,}. {remedy}.")
    return step, times


@dataclass(frozen=True)
class Job:
    """A run that is ready to train: its data is prepared and its folder is set up."""

    config: Config
    out: str
    train: dict[str, Store]
    valid: dict[str, Store]
    steps: int
    parent: str | None = None
    """The checkpoint that `init_from` means."""
    turn: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Tells this job from an earlier one for the same run, whose engine a worker may still hold."""

    def check_visible(self, node: str) -> None:
        """Every worker checks this before step 1, so that storage which is not shared never costs any training."""
        needed = [("--out", f"{self.out}/{runs.EXPERIMENT}")]
        needed += [("cache", f"{store.folder}/{MANIFEST}") for store in self.train.values() if store.shards]
        for setting, path in needed:
            if not storage.exists(path):
                remedy = f"Set {setting} to a folder that all nodes share, or to a bucket URI"
                raise UserError(f"node {node} cannot see {os.path.dirname(path)}. {remedy}.")


@dataclass(frozen=True)
class Instruction:
    """A stretch of training. Hosts keep stretches short, so that they can stop or prune a run between them."""

    until: int
    """The step to stop at, with a checkpoint, leaving the folder free for another worker. A past step just saves."""
    seconds: float = math.inf
    """Report back after this long, at the end of a step."""


@dataclass
class Report:
    """Where a run stands after a stretch of training."""

    status: str
    step: int = 0
    phase: str | None = None
    lines: list[dict[str, Any]] = field(default_factory=list)
    """What `metrics.jsonl` gained."""
    best: dict[str, Any] | None = None
    score: float | None = None
    """Of the latest evaluation."""
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    blame: Blame = "run"
    printed: str = ""
    """What the task wrote to standard output, in a worker whose own is not the user's."""
    warned: str = ""


Host = Callable[[Job, Instruction], Report]


def make_planner(config: Config, stores: dict[str, Store]) -> Planner:
    stages, orders = Stages(config), {}

    def ratios(step: int) -> dict[str, Curve]:
        return {name: source.ratio for name, source in stages.at(step).sources.items()}

    for name, source in config.sources.items():
        batch, key = config.batch.overlaid(source.batch), key_of(config.seed, "order", name)
        share = peak_of(source.ratio) / sum(peak_of(each.ratio) for each in config.sources.values())
        orders[name] = Order(stores[name], batch, key, config.data.memory_mb * 2**20, share)
    return Planner(orders, ratios, config.batch.lanes)


def run_length(config: Config, stores: dict[str, Store]) -> int:
    if config.train.epochs:
        return make_planner(config, stores).steps_for(config.train.epochs)
    return config.train.steps or 0
