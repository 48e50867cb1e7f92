"""Search and scheduling rules, replayed on recorded learning curves over many seeds. It takes about two minutes.

The figure is the training that a sweep needs, counted in whole trials, until it has finished one of the three best of
the recorded trials. One that has tried them all without that is charged as much as 40.
"""

import json
import statistics
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Row
from benchmarks.record_curves import CURVES, EVALUATIONS, SWEEPS, settings_of
from rayjobs import workloads
from rayjobs.config.loading import load_config
from rayjobs.engine.schedule import Timeline
from rayjobs.task import Phase
from rayjobs.tuning.proposals import Proposals, place_of
from rayjobs.tuning.pruning import Ladder, matching_rungs, rungs_of, spent
from rayjobs.tuning.trials import Trial

SEEDS, GOOD, MISSED = 40, 3, 40.0


class Rule(NamedTuple):
    algorithm: str
    scheduler: str
    """`promote` is ours. `stop` never comes back to a trial, and `pasha`
    promotes only up to a top rung, which rises when it ranks trials otherwise than the rung beneath."""
    reduction: int
    matched: bool = True
    """Whether trials are compared at equal shares of their schedules, or at equal steps."""


BASELINE = Rule("random", "stop", 4, matched=False)
CANDIDATES = [Rule("gp", "promote", 2), Rule("gp", "promote", 3), Rule("gp", "stop", 2), Rule("gp", "pasha", 2)]
CANDIDATES += [Rule("gp", "promote", 2, matched=False), Rule("optuna", "promote", 2), Rule("optuna", "stop", 2)]
CANDIDATES += [Rule("random", "promote", 2), Rule("random", "none", 2)]


class Replay:
    """One sweep, a trial at a time. A proposal stands for the nearest recorded trial that has not run yet."""

    def __init__(self, workload: str, seed: int, rule: Rule) -> None:
        settings = {"seed": seed, "search.algorithm": rule.algorithm, "search.reduction": rule.reduction}
        settings["search.scheduler"] = "none" if rule.scheduler == "none" else "asha"
        starter = workloads.PACKAGE / "models" / workload / "starter" / SWEEPS[workload][0]
        config = load_config(starter, settings_of(workload) | settings)
        assert config.search
        self.rule, self.space, self.proposals = rule, config.search.space, Proposals(config, config.search)
        self.proposals.own = {}  # the starters' own values are tuned, which would end many replays at once
        self.search, self.schedule, self.every = config.search, config.schedule, config.train.eval_every or 0
        self.timeline = Timeline.of([Phase()], self.every * EVALUATIONS, self.every)
        self.rungs = [*rungs_of(self.search, self.timeline.evaluations()), self.every * EVALUATIONS]
        self.shares = spent(self.schedule, self.timeline, self.rungs[:-1])
        self.left = [json.loads(line) for line in (CURVES / f"{workload}.jsonl").read_text().splitlines()]
        self.places = [self._place(each["params"]) for each in self.left]
        self.target = sorted(min(each["costs"]) for each in self.left if len(each["costs"]) == EVALUATIONS)[GOOD - 1]
        self.top = 1 if rule.scheduler == "pasha" else len(self.rungs) - 1
        self.trials: list[Trial] = []
        self.curves: dict[str, list[float]] = {}

    def _place(self, values: list[float]) -> np.ndarray:
        return np.array([place_of(each, value) for each, value in zip(self.space.values(), values, strict=True)])

    def _new_trial(self) -> Trial:
        wanted = self._place(list(self.proposals.next(self.trials).values()))
        nearest = int(np.linalg.norm(np.array(self.places) - wanted, axis=1).argmin())
        chosen, _ = self.left.pop(nearest), self.places.pop(nearest)
        self.trials.append(trial := Trial(str(len(self.trials)), dict(zip(self.space, chosen["params"], strict=True))))
        self.curves[trial.id] = list(accumulate(chosen["costs"], min))
        return trial

    def _advance(self, trial: Trial) -> None:
        steps, schedule = self.rungs, self.schedule.model_copy(update={"warmup": trial.params["schedule.warmup"]})
        if self.rule.matched:
            steps = [*matching_rungs(self.search, self.shares, schedule, self.timeline), steps[-1]]
        rung, curve = steps[len(trial.rungs)] // self.every, self.curves[trial.id]
        trial.step, trial.ended = min(rung, len(curve) + 1), 0
        trial.status = "diverged" if len(curve) < rung else "finished" if rung == EVALUATIONS else "pruned"
        if trial.status != "diverged":
            trial.best = {"value": curve[rung - 1], "mode": "min"}
            trial.rungs.append((rung, curve[rung - 1]))

    def _promoted(self, last: Trial | None) -> Trial | None:
        if self.rule.scheduler in ("stop", "none"):
            ladder = Ladder(self.trials, self.rule.reduction, closing=lambda: True)
            return last if last and last.status == "pruned" and ladder.goes_on(last) else None
        there = [each for each in self.trials if len(each.rungs) > self.top]
        orders = {tuple(np.argsort([each.rungs[at][1] for each in there])) for at in (self.top - 1, self.top)}
        self.top = min(self.top + (len(orders) > 1 or not self.left), len(self.rungs) - 1)
        return next(Ladder(self.trials, self.rule.reduction, closing=lambda: not self.left).promotable(self.top), None)

    def cost(self) -> float:
        trial = None
        while (trial := self._promoted(trial)) or self.left:
            self._advance(trial := trial or self._new_trial())
            if trial.status == "finished" and trial.rungs[-1][1] <= self.target:
                return sum(each.step for each in self.trials) / EVALUATIONS
        return MISSED


def mean_cost(workload: str, rule: Rule) -> float:
    return statistics.mean(Replay(workload, seed, rule).cost() for seed in range(1, SEEDS + 1))


def rows() -> Iterator[Row]:
    for workload in SWEEPS:
        baseline = mean_cost(workload, BASELINE)
        for rule in CANDIDATES:
            name = f"{workload}: {rule.algorithm}, {rule.scheduler}, 1 in {rule.reduction}"
            name += "" if rule.matched else ", equal steps"
            yield Row(name, "trials", mean_cost(workload, rule), baseline, "random, stop, 1 in 4: Tune's defaults")
