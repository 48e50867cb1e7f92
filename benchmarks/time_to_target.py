"""Whole-process time until a sweep on part of Penn Treebank reaches a fixed perplexity. It takes about 20 minutes.

`python -m benchmarks.time_to_target` repeats the random search that fixed the target.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness import Row
from benchmarks.processes import lstm_sweep, penn_treebank, sweep_by_hand, sweep_ours

TARGET = 227.85
"""The second best of 40 whole trials of the plain loop at random values, with seed 100."""
SEEDS = range(6, 11)
"""The first five played a part in choosing the search."""
STEPS, EVALUATIONS, MOST_TRIALS = 250, 10, 200
MOST_SECONDS = 90
"""A baseline is stopped after this long and charged only that, so its figure may be too kind."""
SPACE = {
    "optimizer.lr": {"loguniform": [3e-4, 1e-1]},
    "optimizer.weight_decay": {"loguniform": [1e-3, 1]},
    "schedule.warmup": {"uniform": [0, 0.5]},
    "task.dropout": {"uniform": [0, 0.6]},
}
AGAINST = {"asha": "Tune, reused actors, ASHA", "optuna": "Optuna, TPE, Hyperband"}


@contextmanager
def problem(seed: int, **search: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        for split, lines in (("train", 4000), ("valid", 200)):
            text = (penn_treebank() / f"ptb.{split}.txt").read_text()
            Path(name, f"{split}.txt").write_text("".join(text.splitlines(True)[:lines]))
        config = lstm_sweep(Path(name), width=128, layers=1, steps=STEPS, evaluations=EVALUATIONS)
        yield config | {"seed": seed, "search": {"space": SPACE, **search}}


def measure(kind: str, seed: int) -> tuple[float, float]:
    """The seconds, and the training that they went into, in whole trials."""
    with problem(seed, trials=MOST_TRIALS, target=TARGET) as config:
        if kind == "rayjobs":
            seconds, summary = sweep_ours(config)
            best, trained = summary["best"]["value"], sum(trial["step"] for trial in summary["trials"]) / STEPS
        else:
            seconds, _ = sweep_by_hand(kind, config | {"deadline": time.time() + MOST_SECONDS})
            scores = [float(each) for each in Path(config["root"], "scores.txt").read_text().split()[1::2]]
            best, trained = min(scores), len(scores) / EVALUATIONS
    print(f"{kind}, seed {seed}: {best:.1f} in {seconds:.1f} s and {trained:.1f} trials", file=sys.stderr)
    return float("inf") if kind == "rayjobs" and best > TARGET else seconds, trained


def rows() -> Iterator[Row]:
    found = [{kind: measure(kind, seed) for kind in ("rayjobs", *AGAINST)} for seed in SEEDS]
    for index, (name, unit) in enumerate((("time to the target", "s"), ("training to the target", "trials"))):
        medians = {kind: statistics.median(each[kind][index] for each in found) for kind in found[0]}
        yield from (Row(name, unit, medians["rayjobs"], medians[kind], title) for kind, title in AGAINST.items())


if __name__ == "__main__":
    with problem(100, trials=40) as search:
        print(json.loads(sweep_by_hand("random_search", search)[1]))
