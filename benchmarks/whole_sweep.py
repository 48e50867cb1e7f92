"""Twelve 30-step trials of the 2x200 LSTM on two cores, as whole processes. It takes about ten minutes."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.baseline_sweep import RATES, STEPS
from benchmarks.harness import Row
from benchmarks.lm import lstm_config
from rayjobs.config.document import to_yaml


def _seconds(*arguments: object) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - start


def rows() -> list[Row]:
    found = []
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config = lstm_config(folder)
            (folder / "valid.txt").write_text("".join((folder / "train.txt").read_text().splitlines(True)[:20]))
            config["sources"]["text"]["valid"] = "valid.txt"
            config["batch"]["lanes"] = workers
            config["train"] = {"steps": STEPS, "eval_every": STEPS}
            config |= {
                "resources": {"workers": workers},
                "search": {"concurrency": 2 // workers, "space": {"optimizer.lr": {"grid": RATES}}},
            }
            (folder / "sweep.yaml").write_text(to_yaml(config))
            ours, title = (
                _seconds("rayjobs", "tune", folder / "sweep.yaml", "--out", folder / "sweep"),
                f"twelve {workers}-worker trials",
            )
            found.append(
                Row(
                    title,
                    "s",
                    ours,
                    _seconds("benchmarks.baseline_sweep", "documented", folder, workers),
                    "a TorchTrainer per trial",
                )
            )
            if workers == 1:
                found.append(
                    Row(
                        title,
                        "s",
                        ours,
                        _seconds("benchmarks.baseline_sweep", "reused", folder, 1),
                        "a plain loop in reused Tune actors",
                    )
                )
    return found
