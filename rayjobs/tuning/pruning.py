"""Asynchronous successive halving (ASHA): at each rung, a trial goes on only if it is among the best so far."""

import math
from collections.abc import Sequence

from rayjobs.config.search import Search
from rayjobs.tuning.trials import Trial


def rungs_of(search: Search, evaluations: Sequence[int]) -> list[int]:
    """The evaluations nearest to half of the run, a quarter, and so on. A population meets at every one."""
    allowed = [step for step in evaluations[:-1] if step >= (search.grace or 0)]
    if search.scheduler == "none" or not allowed:
        return []
    if search.scheduler == "pbt":
        return allowed
    rungs, ideal = set[int](), evaluations[-1] / search.reduction
    while not rungs or ideal * math.sqrt(search.reduction) >= allowed[0]:
        rungs.add(min(allowed, key=lambda step: abs(math.log(step / ideal))))
        ideal /= search.reduction
    return sorted(rungs)


def survives(trial: Trial, trials: Sequence[Trial], reduction: int) -> bool:
    """At its latest rung. A trial that diverged or failed later sets no standard."""
    rung, cost = trial.rungs[-1]
    costs = [each for other in trials if other.cost is not None for step, each in other.rungs if step == rung]
    return sum(each < cost for each in costs) < math.ceil(len(costs) / reduction)
