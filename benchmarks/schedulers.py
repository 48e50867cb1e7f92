"""Search and scheduling rules, replayed on recorded learning curves over many seeds.

The figure is the training that a sweep needs, counted in whole trials, until it finishes one of the three best of the
recorded trials. One that has tried them all without that is charged as much as running them all.
"""

import json
import statistics
from itertools import accumulate
from typing import Any

import numpy as np

from benchmarks.harness import Row
from benchmarks.record_curves import CURVES, EVALUATIONS, WORKLOADS
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.tuning.proposals import Proposals, place_of
from rayjobs.tuning.pruning import rungs_of, survives
from rayjobs.tuning.trials import Trial

SEEDS, GOOD = 40, 3
BASELINE = ("random", "stop", 3)
CANDIDATES = [("random", "none", 3), ("random", "promote", 3), ("random", "pasha", 3)]
CANDIDATES += [("optuna", "stop", reduction) for reduction in (2, 3, 4)] + [("optuna", "promote", 3)]


class Replay:
    """One sweep, a trial at a time. A proposal stands for the nearest recorded trial that has not run yet."""

    def __init__(
        self, workload: str, recorded: list[dict[str, Any]], seed: int, algorithm: str, reduction: int
    ) -> None:
        settings = {"seed": seed, "search.algorithm": algorithm, "search.reduction": reduction}
        config = load_config(workloads.PACKAGE / "models" / workload / "starter/sweep.yaml", settings)
        assert config.search
        self.search, self.proposals, self.left = config.search, Proposals(config, config.search), list(recorded)
        self.proposals.own = {}  # the starters' own values are often the best, which would end every replay at once
        self.rungs = [*rungs_of(self.search, range(1, EVALUATIONS + 1)), EVALUATIONS]
        finals = sorted(min(each["costs"]) for each in recorded if len(each["costs"]) == EVALUATIONS)
        self.target, self.spent = finals[GOOD - 1], 0
        self.trials: list[Trial] = []
        self.curves: dict[str, list[float]] = {}

    def new_trial(self) -> Trial:
        def places(params: dict[str, Any]) -> np.ndarray:
            return np.array([place_of(each, params[key]) for key, each in self.search.space.items()])

        wanted = places(self.proposals.next(self.trials))
        self.left.remove(chosen := min(self.left, key=lambda each: np.linalg.norm(places(each["params"]) - wanted)))
        self.trials.append(trial := Trial(str(len(self.trials)), chosen["params"]))
        self.curves[trial.id] = list(accumulate(chosen["costs"], min))
        return trial

    def advance(self, trial: Trial) -> bool:
        """Train to the next rung. Returns whether that finishes a good enough trial."""
        rung, curve = self.rungs[len(trial.rungs)], self.curves[trial.id]
        self.spent += min(rung, len(curve) + 1) - trial.step
        trial.step, trial.ended = rung, 0
        if len(curve) < rung:
            trial.status = "diverged"
            return False
        trial.best, trial.status = (
            {"value": curve[rung - 1], "mode": "min"},
            "finished" if rung == EVALUATIONS else "pruned",
        )
        trial.rungs.append((rung, curve[rung - 1]))
        return rung == EVALUATIONS and curve[-1] <= self.target

    def promotable(self, top: int) -> Trial | None:
        """ASHA with promotion: the best waiting trial in the best share of the highest rung below `top`."""
        for level in reversed(range(top)):
            there = sorted(
                (each for each in self.trials if len(each.rungs) > level), key=lambda each: each.rungs[level][1]
            )
            for trial in there[: len(there) // self.search.reduction]:
                if len(trial.rungs) == level + 1 and trial.status == "pruned":
                    return trial
        return None

    def ranks_differ(self, level: int) -> bool:
        """PASHA raises its top rung when that ranks its trials otherwise than the rung below."""
        there = [each for each in self.trials if len(each.rungs) > level]
        return len({tuple(np.argsort([each.rungs[at][1] for each in there])) for at in (level - 1, level)}) > 1

    def cost(self, scheduler: str) -> float:
        top = 1 if scheduler == "pasha" else len(self.rungs) - 1
        while True:
            trial = self.promotable(top) if scheduler in ("promote", "pasha") else None
            if not trial and not self.left:
                if top == len(self.rungs) - 1:
                    return float(len(self.trials))
                top += 1  # PASHA's winner must also run to its end
                continue
            trial = trial or self.new_trial()
            while not self.advance(trial):
                goes_on = scheduler == "none" or (
                    scheduler == "stop"
                    and trial.status == "pruned"
                    and survives(trial, self.trials, self.search.reduction)
                )
                if trial.status != "pruned" or not goes_on:
                    break
            else:
                return self.spent / EVALUATIONS
            if top < len(self.rungs) - 1 and self.ranks_differ(top):
                top += 1


def rows() -> list[Row]:
    found = []
    for workload in WORKLOADS:
        recorded = [json.loads(line) for line in (CURVES / f"{workload}.jsonl").read_text().splitlines()]
        means = {
            (algorithm, scheduler, reduction): statistics.mean(
                Replay(workload, recorded, seed, algorithm, reduction).cost(scheduler) for seed in range(1, SEEDS + 1)
            )
            for algorithm, scheduler, reduction in (BASELINE, *CANDIDATES)
        }
        found += [
            Row(
                f"{workload}: {each[0]}, {each[1]}, 1 in {each[2]}",
                "trials",
                means[each],
                means[BASELINE],
                "random, stop, 1 in 3",
            )
            for each in CANDIDATES
        ]
    return found
