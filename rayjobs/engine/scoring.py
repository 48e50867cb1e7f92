"""The one number by which evaluations, and trials, are compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rayjobs.config.schema import Config
from rayjobs.errors import UserError, suggest
from rayjobs.task import Mode, Phase, Task

_USUAL: dict[str, Mode] = {
    **dict.fromkeys(("loss", "perplexity", "error", "mse", "mae", "rmse"), "min"),
    **dict.fromkeys(("accuracy", "acc", "f1", "match", "bleu", "reward", "auc", "precision", "recall"), "max"),
}


@dataclass(frozen=True)
class Score:
    weights: dict[str, float]
    mode: Mode

    @classmethod
    def of(cls, config: Config, task: Task[Any, Any], phase: Phase, *, last: bool) -> "Score":
        metric = (last and config.train.metric) or phase.metric or task.metric
        weights = {metric: 1.0} if isinstance(metric, str) else metric
        if min(weights.values()) <= 0:
            raise UserError("train.metric: weights must be above 0.")
        if last and config.train.mode:
            return cls(weights, config.train.mode)
        names = [name.rpartition("/")[2] for name in weights]
        modes = {task.modes.get(name) or _USUAL.get(name.rpartition("_")[2]) for name in names}
        if len(modes) > 1 or not (mode := modes.pop()):
            raise UserError(f"is a higher or a lower {' and '.join(names)} better? Set train.mode to max or min.")
        return cls(weights, mode)

    @property
    def name(self) -> str:
        if len(self.weights) == 1:
            return next(iter(self.weights))
        return f"mean({', '.join(f'{weight:g} {name}' for name, weight in self.weights.items())})"

    def value(self, metrics: Mapping[str, Any]) -> float:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        for name in self.weights:
            if name not in numbers:
                raise UserError(f"train.metric: evaluation gives no number called '{name}'. {suggest(name, numbers)}")
        return sum(numbers[name] * weight for name, weight in self.weights.items()) / sum(self.weights.values())

    def beats(self, value: float, other: float) -> bool:
        return value < other if self.mode == "min" else value > other
