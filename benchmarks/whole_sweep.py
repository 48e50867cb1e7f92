"""Twelve 30-step trials of the 2x200 LSTM on two cores, as whole processes. It takes about six minutes."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row
from benchmarks.lm import write_corpus
from benchmarks.processes import lstm_sweep, sweep_by_hand, sweep_ours

RATES = [round(1e-4 * 1.5**power, 6) for power in range(12)]
AGAINST = {"documented": "a TorchTrainer per trial", "reused": "a plain loop in reused Tune actors"}


def rows() -> Iterator[Row]:
    for workers, kinds in ((1, ["reused", "documented"]), (2, ["documented"])):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_corpus(folder / "train.txt")
            (folder / "valid.txt").write_text("".join((folder / "train.txt").read_text().splitlines(True)[:20]))
            config = lstm_sweep(folder, width=200, layers=2, steps=30, evaluations=1)
            config["batch"]["lanes"] = workers
            config |= {"resources": {"workers": workers}, "search": {"space": {"optimizer.lr": {"grid": RATES}}}}
            ours, _ = sweep_ours(config)
            for kind in kinds:
                yield Row(f"twelve {workers}-worker trials", "s", ours, sweep_by_hand(kind, config)[0], AGAINST[kind])
