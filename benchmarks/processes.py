"""Timing whole processes: our commands, and the hand-written scripts that they race."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rayjobs.config.document import to_yaml
from rayjobs.config.loading import flattened

T = TypeVar("T")


def run(module: str, *arguments: object) -> tuple[float, str]:
    """The seconds that `python -m module` took, and what it printed."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return time.perf_counter() - start, done.stdout


def watch(sample: Callable[[int], T], module: str, *arguments: object, every: float = 0.02) -> list[tuple[float, T]]:
    """Run `python -m module`, and meanwhile take samples from its process id, each with the seconds so far.
    The last is of its end."""
    samples, start = [], time.perf_counter()
    line = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as said, subprocess.Popen(line, stdout=said, stderr=said) as process:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(every)
            samples.append((time.perf_counter() - start, sample(process.pid)))
        if process.returncode:
            said.seek(0)
            raise RuntimeError(said.read()[-3000:])
    return samples


def memory_of(pid: int) -> float:
    """The MB of a process and its descendants, with the pages that they share counted once."""
    import ray  # noqa: F401, I001  # it brings psutil
    import psutil

    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return sum(each.memory_full_info().pss for each in [root, *root.children(True)]) / 1e6
    return 0.0


def penn_treebank() -> Path:
    if "PTB" not in os.environ:
        raise SystemExit("Set PTB to the folder that holds ptb.train.txt, ptb.valid.txt and ptb.test.txt.")
    return Path(os.environ["PTB"]).absolute()


def lstm_sweep(folder: Path, width: int, layers: int, steps: int, evaluations: int) -> dict[str, Any]:
    """A config that `plain_trial` can follow too, over `train.txt` and `valid.txt` in a folder."""
    return {
        "seed": 0,
        "root": str(folder),
        "task": {"type": "lm", "width": width, "layers": layers, "dropout": 0.2, "window": 35},
        "sources": {"text": {"train": "train.txt", "valid": "valid.txt"}},
        "batch": {"size": 700, "unit": "tokens"},
        "optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01, "decay": "matrices", "clip": 1.0},
        "schedule": {"type": "linear", "warmup": 0.05},
        "train": {"steps": steps, "eval_every": steps // evaluations},
    }


def sweep_ours(config: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """The seconds of `rayjobs tune`, with its data still to prepare, and its summary."""
    file = Path(config["root"], "sweep.yaml")
    file.write_text(to_yaml(config))
    seconds, _ = run("rayjobs", "tune", file, "--out", file.with_name("sweep"))
    return seconds, json.loads((file.with_name("sweep") / "summary.json").read_text())


def sweep_by_hand(kind: str, config: dict[str, Any]) -> tuple[float, str]:
    file = Path(config["root"], "plain.json")
    values = flattened({key: each for key, each in config.items() if key not in ("search", "resources")})
    file.write_text(json.dumps(values | config["search"] | config.get("resources", {})))
    return run("benchmarks.plain_sweeps", kind, file)
