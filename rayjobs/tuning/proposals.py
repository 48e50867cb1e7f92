"""The values of each new trial: a function of the seed, the trial's number and the trials so far."""

import math
from itertools import filterfalse
from typing import Any

import numpy as np

from rayjobs.config.loading import flattened
from rayjobs.config.schema import Config
from rayjobs.config.search import MAX_TRIALS, Range, Search
from rayjobs.data.randomness import key_of, uniform
from rayjobs.errors import UserError
from rayjobs.tuning.surrogate import most_promising
from rayjobs.tuning.trials import Trial, ranked

DEFAULT_TRIALS = 16
RANDOM_START = 6
REDRAWS = 30
BEST_TRIALS, LATEST_TRIALS = 20, 80
"""All that the model is shown, so that a proposal costs no more as a sweep grows."""


def draw(values: Range, place: float) -> Any:
    """The value at a place in [0, 1) along a range."""
    if values.kind in ("choice", "grid"):
        return values.values[int(place * len(values.values))]
    whole = values.kind.endswith("int")
    low, high = values.values[0], values.values[1] + whole
    value = low * (high / low) ** place if values.kind.startswith("log") else low + (high - low) * place
    return min(math.floor(value), high - 1) if whole else _tidy(value, values)


def place_of(values: Range, value: Any) -> float:
    """The inverse of `draw`."""
    if values.kind in ("choice", "grid"):
        return (values.values.index(value) + 0.5) / len(values.values)
    whole = values.kind.endswith("int")
    scale = math.log if values.kind.startswith("log") else float
    low, high = scale(values.values[0]), scale(values.values[1] + whole)
    return (scale(value + whole / 2) - low) / (high - low)


def _tidy(value: float, values: Range) -> float:
    """Four digits are more than a search can tell apart, and they can be typed."""
    low, high = values.values
    digits = 4 + max(math.floor(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return float(min(max(float(f"{value:.{digits}g}"), low), high))


def _holds(values: Range, value: Any) -> bool:
    if values.kind in ("choice", "grid"):
        return value in values.values
    whole = isinstance(value, int) or not values.kind.endswith("int")
    return isinstance(value, int | float) and whole and values.values[0] <= value <= values.values[1]


def _costs(trial: Trial) -> dict[int, float]:
    """By rung. What a trial scored before it diverged or failed is no guide."""
    rungs = [] if trial.status in ("diverged", "failed") else trial.rungs
    return {level: cost for level, (_, cost) in enumerate(rungs) if cost is not None}


def _is_pending(trial: Trial) -> bool:
    return trial.ended is None and not _costs(trial)


class Proposals:
    def __init__(self, config: Config, search: Search) -> None:
        self.seed = config.seed
        self.search = search
        self.own = flattened(config.model_dump(mode="json"))
        self.grid = {key: each.values for key, each in search.space.items() if each.grid or search.algorithm == "grid"}
        self.free = {key: each for key, each in search.space.items() if key not in self.grid}
        size = math.prod(map(len, self.grid.values()))
        self.total = (search.trials or max(size, DEFAULT_TRIALS)) if self.free else min(search.trials or size, size)
        if self.total > MAX_TRIALS:
            raise UserError(
                f"search.space: its grid has {size:,} points, and a sweep is limited to {MAX_TRIALS:,} trials."
            )
        self._tried: set[str] = set()

    def next(self, trials: list[Trial]) -> dict[str, Any]:
        """Trials are deterministic, so values that were tried are drawn again while there may be others."""
        number, fixed = len(trials), {}
        self._tried.update(repr(trial.params) for trial in trials[len(self._tried) :])
        place = number
        for key, values in reversed(self.grid.items()):
            place, index = divmod(place, len(values))
            fixed[key] = values[index]
        for attempt in range(REDRAWS):
            drawn = {
                key: draw(each, uniform(self.seed, "search", number, attempt, key)) for key, each in self.free.items()
            }
            if not number:
                drawn |= {
                    key: self.own[key]
                    for key, each in self.free.items()
                    if key in self.own and _holds(each, self.own[key])
                }
            elif self.search.algorithm in ("gp", "optuna") and number >= RANDOM_START and not attempt:
                drawn |= self._modelled(trials)
            params = {key: (fixed | drawn)[key] for key in self.search.space}
            if repr(params) not in self._tried:
                break
        return params

    def _modelled(self, trials: list[Trial]) -> dict[str, Any]:
        shown = ranked(trials[:-LATEST_TRIALS])[:BEST_TRIALS] + trials[-LATEST_TRIALS:]
        if not self.free or all(map(_is_pending, shown)):
            return {}
        seed = key_of(self.seed, "model", len(trials)) % 2**32
        return self._by_gp(shown, seed) if self.search.algorithm == "gp" else self._by_tpe(shown, seed)

    def _by_gp(self, trials: list[Trial], seed: int) -> dict[str, Any]:
        curves = np.full((len(trials), max(len(trial.rungs) for trial in trials) + 1), np.nan)
        for curve, trial in zip(curves, trials, strict=True):
            for level, cost in _costs(trial).items():
                curve[level] = cost
            curve[-1] = trial.cost if trial.status == "finished" else np.nan
        places = np.array([[place_of(each, trial.params[key]) for key, each in self.free.items()] for trial in trials])
        pending = np.array(list(map(_is_pending, trials)))
        choices = [len(each.choice or ()) for each in self.free.values()]
        found = most_promising(places, curves, pending, choices, np.random.default_rng(seed))
        return {key: draw(each, place) for (key, each), place in zip(self.free.items(), found.tolist(), strict=True)}

    def _by_tpe(self, trials: list[Trial], seed: int) -> dict[str, Any]:
        """TPE ranks unfinished trials by how far they got and then by score; with no score, last."""
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
        from optuna.trial import TrialState, create_trial

        shapes = {}
        for key, each in self.free.items():
            numeric = IntDistribution if each.kind.endswith("int") else FloatDistribution
            shapes[key] = (
                CategoricalDistribution(range(len(each.values)))
                if each.choice
                else numeric(*each.values, log=each.kind.startswith("log"))
            )
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=seed, multivariate=True, constant_liar=False)
        study = optuna.create_study(sampler=sampler)
        for trial in filterfalse(_is_pending, trials):
            params = {
                key: each.values.index(trial.params[key]) if each.choice else trial.params[key]
                for key, each in self.free.items()
            }
            partial = {"state": TrialState.PRUNED, "intermediate_values": _costs(trial)}
            outcome = {"value": trial.cost} if trial.status == "finished" else partial
            study.add_trial(create_trial(params=params, distributions=shapes, **outcome))
        values = study.ask(shapes).params
        tidied = {key: _tidy(values[key], each) for key, each in self.free.items() if each.kind.endswith("uniform")}
        return values | tidied | {key: each.values[values[key]] for key, each in self.free.items() if each.choice}
