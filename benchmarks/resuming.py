"""From the call of `train` to the end of its first step, when it resumes at step 100,000 and at step 100.

Both runs really got there, with a line of metrics every ten steps, a source in memory and a streamed one.
"""

import signal
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

import rayjobs
from benchmarks.harness import Row
from rayjobs.data.records import Records
from rayjobs.errors import Stopped
from rayjobs.task import Lane

EARLY, LATE, ROUNDS = 100, 100_000, 25


class Trivial(rayjobs.Task[Any, Any]):
    stop_at: ClassVar[int] = 0
    """The step that interrupts the run, as Ctrl-C would."""
    stopped: ClassVar[float] = 0.0
    """When that step began."""

    def encode(self, block: Any) -> dict[str, np.ndarray]:
        return {"x": np.array([row["text"] for row in block.rows], np.float32)}

    def build_model(self) -> nn.Module:
        return nn.Linear(1, 1, bias=False)

    def collate(self, records: Records, lane: Lane[Any]) -> float:
        if lane.step == self.stop_at:
            Trivial.stopped = time.perf_counter()
            signal.raise_signal(signal.SIGINT)
        return float(records.array("x").sum())

    def loss(self, model: nn.Linear, batch: float, lane: Lane[Any]) -> Tensor:
        return (model.weight * batch).sum()


def _config(folder: str) -> dict[str, Any]:
    for name, records in (("held", 10_000), ("streamed", 200_000)):
        np.savetxt(f"{folder}/{name}.txt", np.random.default_rng(0).normal(size=records), "%.3f")
    return {
        "task": {"type": f"{__name__}:Trivial"},
        "sources": {
            "held": {"train": f"{folder}/held.txt"},
            "streamed": {"train": f"{folder}/streamed.txt", "ratio": 2},
        },
        "cache": f"{folder}/cache",
        "data": {"memory_mb": 1, "block_kb": 16},
        "optimizer": {"type": "sgd", "lr": 1e-3},
        "train": {"steps": 2 * LATE, "log_every": 10},
    }


def _seconds_until(step: int, config: dict[str, Any], out: Path) -> float:
    """From the call until a step begins. The run ends with that step."""
    Trivial.stop_at, start = step, time.perf_counter()
    with suppress(Stopped):
        rayjobs.train(config, out=out, in_process=True)
    return Trivial.stopped - start


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        config, seconds = _config(folder), {step: list[float]() for step in (LATE, EARLY)}
        for step in seconds:
            _seconds_until(step, config, Path(folder, str(step)))
        for resumes in range(1, ROUNDS + 1):
            for step, times in seconds.items():
                times.append(_seconds_until(step + 2 * resumes, config, Path(folder, str(step))))
    late, early = (1000 * statistics.median(times) for times in seconds.values())
    return [Row(f"resume at step {LATE:,}", "ms", late, early, f"resume at step {EARLY}")]
