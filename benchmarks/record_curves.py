"""Record whole learning curves from random sweeps of the starter projects, for `schedulers` to replay.

python -m benchmarks.record_curves [WORKLOAD...]
"""

import json
import sys
from pathlib import Path
from typing import Any

import rayjobs
from benchmarks.harness import starter

CURVES = Path(__file__).with_name("curves")
TRIALS, EVALUATIONS = 80, 10
SHARED = {
    "optimizer.lr": {"loguniform": [3e-4, 1e-1]},
    "schedule.warmup": {"uniform": [0, 0.5]},
}
DECAY = {"optimizer.weight_decay": {"loguniform": [1e-3, 1]}}
DROPOUT = {"task.dropout": {"uniform": [0, 0.4]}}
SWEEPS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "lm": (
        "train.yaml",
        {"train.steps": 200},
        DROPOUT
        | {"curriculum.length.amplitude": {"lograndint": [4, 64]}, "sources.docstrings.ratio": {"uniform": [0, 2]}},
    ),
    "translation": ("train.yaml", {"train.steps": 200}, DROPOUT | DECAY | {"task.width": {"choice": [32, 48, 64]}}),
    "limu": ("pretrain.yaml", {"train.steps": 150, "optimizer.type": "adamw"}, DECAY),
    "multitask": (
        "train.yaml",
        {"train.steps": 150, "train.metric": "loss"},
        DROPOUT | {"sources.text.ratio": {"uniform": [0, 1]}, "sources.pairs.ratio": {"uniform": [0, 1]}},
    ),
    "chaincoder": (
        "train.yaml",
        {"train.steps": 80},
        DROPOUT | {"curriculum.io.amplitude": {"uniform": [5, 16]}, "curriculum.code.amplitude": {"uniform": [2.5, 6]}},
    ),
}
"""By workload: the starter's config, changes to it, and the space beyond the shared ranges."""


def settings_of(workload: str) -> dict[str, Any]:
    _, changes, space = SWEEPS[workload]
    search = {"trials": TRIALS, "algorithm": "random", "scheduler": "none", "space": SHARED | space}
    every = changes["train.steps"] // EVALUATIONS
    return changes | {"train.eval_every": every, "train.save_every": "10m", "search": search}


def write_curves(workload: str, sweep: Path) -> None:
    summary = json.loads((sweep / "summary.json").read_text())
    metric, sign = summary["best"]["metric"], 1 if summary["best"]["mode"] == "min" else -1
    trials = []
    for trial in summary["trials"][1:]:  # the first has the starter's own values, which are tuned
        lines = map(json.loads, (sweep / "trials" / trial["id"] / "metrics.jsonl").read_text().splitlines())
        costs = [float(f"{sign * score:.5g}") for line in lines if (score := line.get(f"valid/{metric}")) is not None]
        trials.append(json.dumps({"params": list(trial["params"].values()), "costs": costs}) + "\n")
    (CURVES / f"{workload}.jsonl").write_text("".join(trials))


if __name__ == "__main__":
    for name in sys.argv[1:] or SWEEPS:
        with starter(name) as project:
            rayjobs.tune(project / SWEEPS[name][0], settings_of(name), out=project / "sweep")
            write_curves(name, project / "sweep")
