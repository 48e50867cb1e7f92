"""The `search` section: what a sweep varies, and how."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_serializer, model_validator

from rayjobs.config.document import plain
from rayjobs.settings import Duration, Settings

MAX_TRIALS = 100_000
NOT_SEARCHED = ("search", "resources", "cache", "tracking")

_Values = Annotated[list[Any], BeforeValidator(plain), Field(min_length=1)]


class Range(Settings):
    """The values that a sweep may give one key. Bounds are included."""

    uniform: tuple[float, float] | None = None
    """Any number between two bounds."""
    loguniform: tuple[float, float] | None = None
    """Likewise, with every order of magnitude equally likely."""
    randint: tuple[int, int] | None = None
    """A whole number between two bounds."""
    lograndint: tuple[int, int] | None = None
    """Likewise, on a log scale."""
    choice: _Values | None = None
    """One of these values."""
    grid: _Values | None = None
    """Each of these values in turn, crossed with every other grid."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(values is not None for _, values in self) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        if self.kind not in ("choice", "grid") and self.values[0] >= self.values[1]:
            raise ValueError("the lower bound comes first, and must be below the upper")
        if self.kind.startswith("log") and self.values[0] <= 0:
            raise ValueError("a log range must lie above 0")
        return self

    @model_serializer
    def _as_written(self) -> dict[str, list[Any]]:
        return {self.kind: self.values}

    @property
    def kind(self) -> str:
        return next(kind for kind, values in vars(self).items() if values is not None)

    @property
    def values(self) -> list[Any]:
        """The bounds, or the listed values."""
        return list(getattr(self, self.kind))


class Search(Settings):
    space: dict[str, Range] = Field(min_length=1)
    """A range for each dotted key to vary."""
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    """How many trials to run. By default, each point of a pure grid once, and otherwise 16 or the grid's size."""
    algorithm: Literal["gp", "optuna", "random", "grid"] = "gp"
    """A Gaussian process or Optuna's TPE, which also learn from paused trials; random draws; or all listed values."""
    scheduler: Literal["asha", "pbt", "none"] = "asha"
    """Pause trials that fall behind; or replace them with forks of the best, in a population of `trials`."""
    reduction: int = Field(default=2, ge=2)
    """ASHA promotes one trial in this many at each rung, and rungs lie this factor apart."""
    grace: PositiveInt | None = None
    """No trial is pruned before this step. By default, the first evaluation."""
    concurrency: PositiveInt | None = None
    """The most trials at once. By default, as many as the cluster holds."""
    metric: str | dict[str, float] | None = None
    """The score to compare, in place of `train.metric`."""
    mode: Literal["min", "max"] | None = None
    """Which way is better, in place of `train.mode`."""
    time: Duration | None = None
    """Start no more trials once the sweep has run this long, over all its commands. One still runs to its end."""
    target: float | None = None
    """Stop as soon as a trial has finished with a score this good."""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.scheduler == "pbt" and (self.time or self.target is not None):
            raise ValueError("a population finishes all at once, so pbt takes no time or target")
        if self.algorithm == "grid" and (
            keys := [key for key, each in self.space.items() if not (each.grid or each.choice)]
        ):
            raise ValueError(f"a grid search needs listed values, and {keys[0]} has bounds")
        return self
