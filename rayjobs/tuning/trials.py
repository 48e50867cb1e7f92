"""A sweep's record of its trials. It is all that the searcher and the scheduler know, so a resume forgets nothing."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from rayjobs import runs, storage
from rayjobs.errors import UserError


@dataclass
class Trial:
    id: str
    params: dict[str, Any]
    status: str = "running"
    step: int = 0
    best: dict[str, Any] | None = None
    """Its best evaluation so far: `step`, `metric`, `mode`, `value`, `checkpoint` and `metrics`."""
    rungs: list[tuple[int, float | None]] = field(default_factory=list)
    """Its step and score at each rung, negated where higher is better. None if it could not be compared there."""
    error: str | None = None
    losses: int = 0
    """How often its slot was lost."""
    ended: float | None = None
    """The sweep's seconds so far when it ended."""
    parent: Annotated[str, Field(pattern="^[0-9]+$")] | None = None
    """The trial that it was forked from. It then began with the values in `start`, and `changes` led to `params`."""
    start: dict[str, Any] | None = None
    changes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def value(self) -> float | None:
        return self.best["value"] if self.best and self.status not in ("diverged", "failed") else None

    def as_cost(self, score: float) -> float:
        """A score of this trial's metric, such that lower is better. The trial must have been evaluated."""
        assert self.best
        return score if self.best["mode"] == "min" else -score

    @property
    def cost(self) -> float | None:
        return None if (value := self.value) is None else self.as_cost(value)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self.best and self.best["checkpoint"])

    def folder(self, sweep: str) -> str:
        return f"{sweep}/trials/{self.id}"

    def save(self, sweep: str) -> None:
        storage.write_json(f"{self.folder(sweep)}/{runs.TRIAL}", asdict(self))


def trial_id(number: int) -> str:
    return f"{number:03d}"


def load_trials(sweep: str, keys: Collection[str]) -> list[Trial]:
    """`keys` are the space's. A record that sets any other could name code to run."""
    trials: list[Trial] = []
    records = TypeAdapter(Trial)
    while storage.exists(path := f"{sweep}/trials/{trial_id(len(trials))}/{runs.TRIAL}"):
        try:
            trial = records.validate_python(storage.read_json(path))
        except ValueError:
            trial = None
        if not trial or trial.id != trial_id(len(trials)) or set(trial.params | (trial.start or {})) != set(keys):
            raise UserError(f"{path} is damaged. Restore it, or start again in another --out.")
        trials.append(trial)
    return trials


def ranked(trials: list[Trial]) -> list[Trial]:
    """Finished trials by score, then the rest by how far they got."""

    def rank(trial: Trial) -> tuple[bool, bool, int, float]:
        finished, cost = trial.status == "finished", trial.cost
        return cost is None, not finished, 0 if finished else -trial.step, cost or 0.0

    return sorted(trials, key=rank)
