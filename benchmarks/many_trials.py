"""A sweep of 1,000 trivial trials under the default search, one at a time: its pace and memory, early and late."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row
from benchmarks.processes import lstm_sweep, memory_of, run, watch
from benchmarks.time_to_target import SPACE
from rayjobs.config.document import to_yaml

TRIALS, STRETCH = 1000, 100


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for split in ("train", "valid"):
            (folder / f"{split}.txt").write_text("a few words to learn\n" * 20)
        config = lstm_sweep(folder, width=4, layers=1, steps=2, evaluations=2)
        config["search"] = {"space": SPACE, "trials": TRIALS, "concurrency": 1}
        (folder / "sweep.yaml").write_text(to_yaml(config))

        def sample(pid: int) -> tuple[int, float]:
            trials = folder / "sweep/trials"
            return len(os.listdir(trials)) if trials.exists() else 0, memory_of(pid)

        samples = watch(sample, "rayjobs", "tune", folder / "sweep.yaml", "--out", folder / "sweep", every=0.5)
        seconds, started, memory = np.array([(at, *each) for at, each in samples if each[0] < TRIALS]).T
        edges = [100, 100 + STRETCH, TRIALS - 20 - STRETCH, TRIALS - 20]
        (early, _, late), held = np.diff(np.interp(edges, started, seconds)), np.interp(edges, started, memory)
        against = f"trials {edges[0]} to {edges[1]}"
        yield Row(
            f"a trial, from {edges[2]} to {edges[3]}", "ms", 1000 * late / STRETCH, 1000 * early / STRETCH, against
        )
        yield Row("memory of all processes, then", "MB", held[3], held[1], against)
        yield Row("writing the report", "s", run("rayjobs", "report", folder / "sweep")[0])
        yield Row("the report's size", "MB", (folder / "sweep/report.html").stat().st_size / 1e6)
