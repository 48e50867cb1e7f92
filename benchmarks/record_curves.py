"""Record whole learning curves from random sweeps of the starter projects, for `schedulers` to replay.

python -m benchmarks.record_curves [WORKLOAD...]
"""

import json
import sys
from pathlib import Path

import rayjobs
from benchmarks.harness import starter
from rayjobs.config.loading import load_config

CURVES = Path(__file__).with_name("curves")
TRIALS, EVALUATIONS = 32, 9
WORKLOADS = ("lm", "translation", "limu", "multitask")


def record(workload: str) -> None:
    with starter(workload) as project:
        every = (load_config(project / "sweep.yaml").train.steps or 0) // EVALUATIONS
        settings = {"train.steps": every * EVALUATIONS, "train.eval_every": every, "train.patience": None}
        settings |= {"search.trials": TRIALS, "search.algorithm": "random", "search.scheduler": "none"}
        summary = rayjobs.tune(project / "sweep.yaml", settings, out=project / "sweep")
        metric, sign = summary["best"]["metric"], 1 if summary["best"]["mode"] == "min" else -1
        trials = []
        for trial in summary["trials"]:
            lines = map(json.loads, (project / "sweep/trials" / trial["id"] / "metrics.jsonl").read_text().splitlines())
            costs = [round(sign * score, 4) for line in lines if (score := line.get(f"valid/{metric}")) is not None]
            trials.append(json.dumps({"params": trial["params"], "costs": costs}) + "\n")
    CURVES.mkdir(exist_ok=True)
    (CURVES / f"{workload}.jsonl").write_text("".join(trials))


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        record(name)
