"""Values that change in the course of a run: a curriculum's knobs and scheduled mix ratios."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeFloat, PositiveFloat, Tag, model_validator

from rayjobs.settings import Settings


class _Shape(Settings):
    unit: Literal["steps", "epochs"] = "steps"
    """What time is counted in, from 0. Epochs are whole passes over the main source."""


class Triangle(_Shape):
    """Starts at `amplitude`, falls to `low` in half a period and climbs back."""

    shape: Literal["triangle"]
    amplitude: NonNegativeFloat
    """The highest value."""
    period: PositiveFloat
    """The length of one cycle."""
    low: NonNegativeFloat = 0
    """The lowest value."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.amplitude:
            raise ValueError("low must not exceed amplitude")
        return self

    def at(self, time: int) -> float:
        phase = (time / self.period + 0.5) % 1
        return self.low + 2 * (self.amplitude - self.low) * min(phase, 1 - phase)

    @property
    def peak(self) -> float:
        return self.amplitude


class Linear(_Shape):
    """Moves from `start` to `end`, and stays there."""

    shape: Literal["linear"]
    start: NonNegativeFloat
    """The first value."""
    end: NonNegativeFloat
    """The last value."""
    over: PositiveFloat
    """How long the move takes."""

    def at(self, time: int) -> float:
        return self.start + (self.end - self.start) * min(time / self.over, 1)

    @property
    def peak(self) -> float:
        return max(self.start, self.end)


class Stages(_Shape):
    """Holds each of `values` for its length."""

    shape: Literal["stages"]
    values: list[NonNegativeFloat] = Field(min_length=1)
    """One value per stage."""
    lengths: list[PositiveFloat]
    """How long each stage lasts. Without `repeat`, the last lasts to the end and needs no length."""
    repeat: bool = False
    """Start again after the last stage."""

    @model_validator(mode="after")
    def _paired(self) -> Self:
        if len(self.values) - len(self.lengths) not in ((0,) if self.repeat else (0, 1)):
            raise ValueError(f"{len(self.values)} values need {len(self.values)} lengths, not {len(self.lengths)}")
        return self

    def at(self, time: int) -> float:
        ends = list(accumulate(self.lengths))
        return self.values[min(bisect_right(ends, time % ends[-1] if self.repeat else time), len(self.values) - 1)]

    @property
    def peak(self) -> float:
        return max(self.values)


def _shape_of(value: Any) -> str:
    return str(value.get("shape")) if isinstance(value, dict) else getattr(value, "shape", "number")


Curve = Annotated[
    Annotated[NonNegativeFloat, Tag("number")]
    | Annotated[Triangle, Tag("triangle")]
    | Annotated[Linear, Tag("linear")]
    | Annotated[Stages, Tag("stages")],
    Discriminator(
        _shape_of,
        custom_error_type="shape",
        custom_error_message="should be a number, or have a shape: triangle, linear or stages",
    ),
]


def value_at(curve: Curve, step: int, epoch: int) -> float:
    """The value once `step` steps and `epoch` passes over the main source are done."""
    if isinstance(curve, _Shape):
        return curve.at(step if curve.unit == "steps" else epoch)
    return curve


def peak_of(curve: Curve) -> float:
    return curve.peak if isinstance(curve, _Shape) else curve
