"""The run's phases in steps, and the learning rate at each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from rayjobs.config.schema import Schedule
from rayjobs.task import Phase


def lr_factor(schedule: Schedule, step: int, steps: int, epoch: int) -> float:
    """What multiplies the peak rate at `step`, from 1, of a phase that has `steps` and has done `epoch` passes."""
    warmup = schedule.warmup if schedule.warmup >= 1 else schedule.warmup * steps
    noam = (schedule.width * warmup) ** -0.5 if schedule.type == "inverse_sqrt" and schedule.width else 1.0
    if step < warmup:
        return noam * step / warmup
    # The last step still moves the weights, unless the decay counts from the start.
    done = step / steps if schedule.from_start else max(step - 1 - warmup, 0) / max(steps - warmup, 1)
    match schedule.type:
        case "linear":
            return schedule.floor + (1 - schedule.floor) * (1 - done)
        case "cosine":
            return schedule.floor + (1 - schedule.floor) * (1 + math.cos(math.pi * done)) / 2
        case "inverse_sqrt":
            return noam * max(math.sqrt(warmup / step), schedule.floor)
        case "step":
            assert schedule.every
            time = step - 1 if schedule.unit == "steps" else epoch
            after = schedule.every if schedule.after is None else schedule.after
            return max(schedule.factor ** max((time - after) // schedule.every + 1, 0), schedule.floor)
    return 1.0


@dataclass(frozen=True)
class Timeline:
    phases: tuple[Phase, ...]
    """Those that get at least one step; or only the last, in a run of none."""
    lengths: dict[str, int]
    eval_every: int

    @classmethod
    def of(cls, phases: Sequence[Phase], steps: int, eval_every: int | None) -> "Timeline":
        phases = [phase for phase in phases if phase.share]
        shares = list(accumulate(phase.share for phase in phases))
        ends = [0, *(math.floor(steps * share / shares[-1] + 1e-9) for share in shares)]
        lengths = {phase.name: end - start for phase, (start, end) in zip(phases, pairwise(ends), strict=True)}
        kept = tuple(phase for phase in phases if lengths[phase.name] or phase is phases[-1])
        return cls(kept, lengths, eval_every or max(math.ceil(steps / 10), 1))

    def named(self, name: str) -> Phase:
        return next(phase for phase in self.phases if phase.name == name)

    def phase_at(self, step: int) -> str:
        """The phase that a step belongs to, if patience ends none early."""
        return next(
            name for name, end in zip(self.lengths, accumulate(self.lengths.values()), strict=True) if step <= end
        )

    def evaluations(self) -> list[int]:
        """The steps that are evaluated, if patience ends no phase early."""
        steps: list[int] = []
        for length in self.lengths.values():
            start = steps[-1] if steps else 0
            steps += [*range(start + self.eval_every, start + length, self.eval_every), start + length][:length]
        return steps
