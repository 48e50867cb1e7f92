"""Which source and records each lane of each step gets. Every worker works out the same plan."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rayjobs.data.curves import Curve, value_at
from rayjobs.data.ordering import Cursor, Order, Slice
from rayjobs.errors import UserError

WALK_PASSES = 50
WALK_STEPS = 200_000


class Deal(NamedTuple):
    """One lane of a step. Its slice is None where the source's pass ended first."""

    source: str
    slice: Slice | None


@dataclass
class Position:
    """All that there is to save of a plan."""

    step: int
    credits: dict[str, float]
    """The lanes that each source is owed, against its exact share so far."""
    cursors: dict[str, Cursor]
    batches: dict[str, int]
    examples: int = 0
    tokens: int = 0
    """These two are added up by the engine, since each worker knows only its own lanes'."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Position":
        return replace(cls(**saved), cursors={name: Cursor(*cursor) for name, cursor in saved["cursors"].items()})


class Planner:
    def __init__(self, orders: Mapping[str, Order], ratios: Callable[[int], Mapping[str, Curve]], lanes: int) -> None:
        self.orders = orders
        self.curves = ratios
        self.lanes = lanes
        self.main = next(iter(orders))
        self.position = Position(
            0, dict.fromkeys(orders, 0.0), dict.fromkeys(orders, Cursor()), dict.fromkeys(orders, 0)
        )

    def fork(self) -> "Planner":
        """A copy to look ahead with."""
        ahead = copy(self)
        ahead.position = deepcopy(self.position)
        return ahead

    @property
    def epoch(self) -> int:
        """Whole passes over the main source so far."""
        return self.position.cursors[self.main].passes

    def passes(self, source: str) -> float:
        return self.orders[source].epochs(self.position.cursors[source])

    def ratios(self) -> dict[str, float]:
        """The ratios of the next step."""
        step = self.position.step
        return {name: value_at(curve, step, self.epoch) for name, curve in self.curves(step).items()}

    def next_step(self) -> list[Deal]:
        position = self.position
        deals = []
        for source, lanes in self._mix().items():
            slices, position.cursors[source] = self.orders[source].take(position.cursors[source], lanes)
            deals += [Deal(source, each) for each in slices] + [Deal(source, None)] * (lanes - len(slices))
            position.batches[source] += lanes
        position.step += 1
        return deals

    def _mix(self) -> dict[str, int]:
        """Each lane goes to the source that is furthest behind its exact share."""
        ratios = {name: ratio for name, ratio in self.ratios().items() if ratio}
        if not ratios:
            raise UserError(f"every source's ratio is 0 at step {self.position.step + 1}. Keep one above 0.")
        if len(ratios) == 1:
            return dict.fromkeys(ratios, self.lanes)
        credits, total = self.position.credits, sum(ratios.values())
        lanes = dict.fromkeys(ratios, 0)
        for _ in range(self.lanes):
            for name, ratio in ratios.items():
                credits[name] += ratio / total
            chosen = max(ratios, key=credits.__getitem__)
            credits[chosen] -= 1
            lanes[chosen] += 1
        return {name: count for name, count in lanes.items() if count}

    def steps_for(self, epochs: float) -> int:
        """The steps that take the main source through `epochs` passes. A very long run goes at its early pace."""
        ahead = self.fork()
        while (done := ahead.passes(self.main)) < epochs:
            if done >= WALK_PASSES or ahead.position.step >= WALK_STEPS:
                if not done or not ahead.ratios()[self.main]:
                    raise UserError(
                        f"train.epochs: the ratio of {self.main} stays at 0, so its passes never end. Give train.steps."
                    )
                return round(ahead.position.step * epochs / done)
            ahead.next_step()
        return ahead.position.step
