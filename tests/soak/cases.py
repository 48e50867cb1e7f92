"""What the soak runs, and what befalls it."""

from dataclasses import dataclass, field
from pathlib import Path

from rayjobs.starting import IN_DRIVER_BYTES
from tests.support import numbered, rich_config, write_lines

TASK = f"{Path(__file__).with_name('task.py')}:Beating"
KILLS = ("driver", "starting driver", "worker", "node")
SPACE = {"optimizer.lr": {"loguniform": [0.003, 0.3]}, "sources.b.ratio": {"uniform": [0.2, 2]}}


@dataclass(frozen=True)
class Case:
    name: str
    command: str
    blows: dict[str, int]
    """How many of each kind, in a soak of 100 kills."""
    settings: dict = field(default_factory=dict)
    in_process: bool = False
    nodes: int = 0
    """One-CPU nodes of a cluster to run on, in place of the embedded Ray."""

    def config(self, folder):
        config = rich_config(folder, steps=150, eval_every=10, save_every=3, log_every=2)
        config["task"] |= {"type": TASK, "pace": 0.001 if self.in_process else 0.005}
        config["resources"]["restarts"] = 50
        if self.command == "prepare":  # large enough for Ray Data
            write_lines(folder / "a.txt", [line.ljust(2000) for line in numbered(2 * IN_DRIVER_BYTES // 2000)])
        return config


def sweep(scheduler, trials, concurrency, **search):
    search |= {"scheduler": scheduler, "trials": trials, "concurrency": concurrency, "space": SPACE}
    return {"search": search, "train.steps": 40}


TWO = {"resources.workers": 2}

# The slowest come first, so that the two at a time end together.
CASES = [
    Case("run of two workers on nodes", "train", {"driver": 1, "worker": 1, "node": 3, "Ctrl-C": 1}, TWO, nodes=2),
    Case("sweep of two-worker trials", "tune", {"driver": 1, "worker": 3}, sweep("asha", 4, 1) | TWO),
    Case(
        "ASHA sweep",
        "tune",
        {"driver": 2, "starting driver": 1, "worker": 5, "damage": 1, "full disk": 1},
        sweep("asha", 8, 1),
    ),
    Case("run of two workers", "train", {"driver": 1, "worker": 3}, TWO),
    Case("PBT sweep", "tune", {"driver": 2, "worker": 4}, sweep("pbt", 4, 2)),
    Case("sweep on nodes", "tune", {"driver": 1, "node": 2}, sweep("none", 4, 2, algorithm="random"), nodes=2),
    Case("run of one worker", "train", {"driver": 1, "starting driver": 1, "worker": 2}),
    Case("prepare on nodes", "prepare", {"node": 2}, nodes=2),
    Case("prepare on Ray Data", "prepare", {"driver": 2, "worker": 5}),
    Case("prepare in process", "prepare", {"driver": 15, "full disk": 3}, in_process=True),
    Case(
        "run in process",
        "train",
        {"driver": 32, "starting driver": 10, "Ctrl-C": 6, "damage": 12, "full disk": 8},
        {"train.save_every": 1},
        in_process=True,
    ),
]
