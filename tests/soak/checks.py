"""What must hold of a folder after every blow, and at the end."""

import json

from rayjobs import checkpoints, runs
from rayjobs.checkpoints import Checkpoint, Damaged
from tests.support import assert_same_run, assert_same_weights, history, trace, weights


def run_folders(out):
    return [out, *sorted(out.glob("trials/*"))]


class Ledger:
    """All that was ever seen published in a folder. The command may still be writing it."""

    def __init__(self, out, cache):
        self.out = out
        self.cache = cache
        self.newest = {}
        """By run: the step of its newest checkpoint."""
        self.trials = {}
        """By folder: the record of each trial."""
        self.shards = {}
        self.damaged = set()
        """Checkpoints that the soak itself damaged."""

    def review(self):
        faults = {run: self._fault(run) for run in run_folders(self.out)}
        # Read afterwards, since a trial's record gives its checkpoints up before they are deleted.
        trials = {file.parent: json.loads(file.read_text()) for file in self.out.glob(f"trials/*/{runs.TRIAL}")}
        for run, trial in trials.items():
            if trial["best"] and not trial["best"]["checkpoint"]:
                faults[run], self.newest[run] = None, 0
        assert not any(faults.values()), [fault for fault in faults.values() if fault]

        for run, before in self.trials.items():
            now = trials[run]
            assert now["params"] == before["params"], f"{run} has other values"
            assert now["rungs"][: len(before["rungs"])] == before["rungs"], f"{run} has lost a rung"
            assert before["status"] != "finished" or now == before, f"{run} had finished, and has changed"
        shards = {
            file: file.stat().st_mtime_ns
            for receipt in self.cache.glob("*/[0-9]*.json")
            for file in receipt.parent.glob(f"{receipt.stem}-*.arrow")
        }
        assert self.shards.items() <= shards.items(), "a finished shard was lost or written again"
        self.trials, self.shards = trials, shards

    def _fault(self, run):
        steps = checkpoints.published(str(run))
        if max(steps, default=0) < self.newest.get(run, 0):
            return f"{run} had a checkpoint at step {self.newest[run]}, and now has {steps}"
        for step in steps:
            if (folder := run / checkpoints.name_of(step)) not in self.damaged:
                try:
                    checkpoint = Checkpoint.open(str(folder))
                    for name in checkpoint.contents["files"]:
                        checkpoint.read(name)
                    self.newest[run] = max(step, self.newest.get(run, 0))
                except Damaged as damage:
                    if (folder / checkpoints.MANIFEST).exists():  # or else it was retired just now
                        return str(damage)
        return None


def prepared(cache):
    """Without the folders' names, which also depend on what the process has imported."""
    files = [*cache.glob("state-*.json"), *cache.glob("*/manifest.json"), *cache.glob("*/*.arrow")]
    return sorted(file.read_bytes() for file in files)


def outcome(folder):
    summary = runs.read_summary(str(folder))
    trials = [trial | {"ended": None} for trial in summary.get("trials", [])]
    return json.dumps([trials, *map(summary.get, ("status", "step", "best", "sources"))], indent=1, sort_keys=True)


def assert_twins(command, one, other):
    assert prepared(one / "cache") == prepared(other / "cache") != [], "the prepared data differs"
    assert not (litter := list(one.glob("**/checkpoints/*/*.partial"))), f"half-written files remain: {litter}"
    if command == "prepare":
        return
    one, other = one / "out", other / "out"
    assert outcome(one) == outcome(other), f"the summaries differ: {outcome(one)}\n{outcome(other)}"
    if command == "train":
        assert_same_run(one, other)
        assert all((each == weights(other, "best")[name]).all() for name, each in weights(one, "best").items())
    for ours, theirs in list(zip(run_folders(one), run_folders(other), strict=True))[1:]:
        assert (history(ours), trace(ours)) == (history(theirs), trace(theirs)), f"{ours} has another history"
        status = runs.read_summary(str(ours))["status"]
        assert status == runs.read_summary(str(theirs))["status"], f"{ours} is {status}"
        if status == "finished":
            assert_same_weights(ours, theirs)
        else:
            assert not checkpoints.folders(str(ours)), f"{ours} is {status}, and has checkpoints"
