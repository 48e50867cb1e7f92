"""Asynchronous successive halving (ASHA) with promotion.

A trial pauses at a rung unless it is among the best to have reached it. As worse ones arrive, it may yet be promoted.
"""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from rayjobs.config.schema import Schedule
from rayjobs.config.search import Search
from rayjobs.engine.schedule import Timeline, lr_factor
from rayjobs.tuning.trials import Trial

SAMPLES = 200


def _allowed(search: Search, evaluations: Sequence[int]) -> list[int]:
    return [step for step in evaluations[:-1] if step >= (search.grace or 0)]


def rungs_of(search: Search, evaluations: Sequence[int]) -> list[int]:
    """The evaluations nearest to half of the run, a quarter, and so on. A population meets at every one."""
    allowed = _allowed(search, evaluations)
    if search.scheduler == "none" or not allowed:
        return []
    if search.scheduler == "pbt":
        return allowed
    rungs, ideal = set[int](), evaluations[-1] / search.reduction
    while not rungs or ideal * math.sqrt(search.reduction) >= allowed[0]:
        rungs.add(min(allowed, key=lambda step: abs(math.log(step / ideal))))
        ideal /= search.reduction
    return sorted(rungs)


def spent(schedule: Schedule, timeline: Timeline, steps: Sequence[int]) -> np.ndarray:
    """At each of `steps`, the share of the whole run's summed learning rate that has been used."""
    ends, sums = [0.0], [0.0]
    for length in filter(None, timeline.lengths.values()):
        start = ends[-1]
        for step in np.unique(np.linspace(1, length, SAMPLES).round().astype(int)).tolist():
            sums.append(sums[-1] + (start + step - ends[-1]) * lr_factor(schedule, step, length, 0))
            ends.append(start + step)
    return np.interp(steps, ends, sums) / (sums[-1] or 1)


def matching_rungs(search: Search, shares: np.ndarray, schedule: Schedule, timeline: Timeline) -> list[int]:
    """A trial's evaluations that are nearest to the rungs' `spent` shares. Compared at equal steps, a long warm-up
    would lose to a short one whatever their ends."""
    allowed = _allowed(search, timeline.evaluations())
    own = np.log(spent(schedule, timeline, allowed) + 1e-12)
    return [allowed[np.abs(own - math.log(share + 1e-12)).argmin()] for share in shares if allowed]


def _place(level: int, trial: Trial) -> tuple[float, int]:
    return trial.rungs[level][1] or 0.0, int(trial.id)


class Ladder:
    """Where a sweep's trials stand. Levels count the rungs from 0."""

    def __init__(self, trials: Sequence[Trial], reduction: int, closing: Callable[[], bool]) -> None:
        """Once `closing`, no new trial will come, so shares are rounded up and some trial is sure to reach the end."""
        self.reduction, self.closing = reduction, closing
        self.standings = defaultdict[int, list[Trial]](list)
        """The trials that have reached each rung, best first. Kept in order, so that no report has to sort them."""
        for trial in trials:
            for level in range(len(trial.rungs)) if trial.status not in ("diverged", "failed") else ():
                self.arrive(trial, level)

    def arrive(self, trial: Trial, level: int) -> None:
        if trial.rungs[level][1] is not None:
            insort(self.standings[level], trial, key=partial(_place, level))

    def withdraw(self, trial: Trial) -> None:
        """One that diverged or failed sets no standard."""
        for there in self.standings.values():
            there[:] = [each for each in there if each is not trial]

    def leaders(self, level: int) -> list[Trial]:
        there = self.standings[level]
        return there[: (math.ceil if self.closing() else math.floor)(len(there) / self.reduction)]

    def goes_on(self, trial: Trial) -> bool:
        leaders = self.leaders(level := len(trial.rungs) - 1)
        return bool(leaders) and _place(level, trial) <= _place(level, leaders[-1])

    def promotable(self, levels: int) -> Iterator[Trial]:
        """The paused trials among the rungs' leaders, best first from the highest rung down."""
        return (each for level in reversed(range(levels)) for each in _paused(self.leaders(level), level))

    def far_behind(self, level: int) -> list[Trial]:
        """The paused trials that are unlikely to be promoted: a rung's cut wanders by the root of its arrivals."""
        there = self.standings[level]
        return _paused(there, level)[math.isqrt(len(there)) :]


def _paused(trials: list[Trial], level: int) -> list[Trial]:
    return [trial for trial in trials if trial.status == "pruned" and len(trial.rungs) == level + 1]
