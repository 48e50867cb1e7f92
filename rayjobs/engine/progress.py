"""The engine's counters: everything in a checkpoint that is neither a tensor nor the data's position."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    phase: str
    step: int = 0
    seconds: float = 0.0
    phase_start: int = 0
    phase_start_epoch: int = 0
    stale: int = 0
    """Evaluations since the best."""
    score: float | None = None
    """Of the latest evaluation."""
    bests: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each phase's best evaluation: `step`, `metric`, `mode`, `value`, `checkpoint` and all its `metrics`."""
    means: dict[str, list[float]] = field(default_factory=dict)
    """Totals and counts since the last logged step."""

    @property
    def best(self) -> dict[str, Any] | None:
        return self.bests.get(self.phase)
