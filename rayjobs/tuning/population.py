"""Population-based training. All trials pause at each evaluation, and forks of the best replace the worst.

Each generation is worked out from the trials' records alone, so a kill at any moment leads to the same sweep.
"""

from typing import Any

from rayjobs import checkpoints, forking, locating
from rayjobs.config.schema import Config, is_changeable
from rayjobs.config.search import Range
from rayjobs.data.randomness import uniform
from rayjobs.engine.schedule import Timeline
from rayjobs.job import Report
from rayjobs.tuning.policy import Policy
from rayjobs.tuning.proposals import draw, place_of
from rayjobs.tuning.trials import Trial, trial_id

REPLACED = 0.25
REDRAWN = 0.25
NUDGE = 0.1
"""A perturbation's size, as a fraction of the range."""


def perturbed(values: Range, value: Any, *key: int | str) -> Any:
    chance = uniform(*key)
    if chance < REDRAWN:
        return draw(values, chance / REDRAWN)
    size = 1 / len(values.values) if values.kind in ("choice", "grid") else NUDGE
    place = place_of(values, value) + (size if chance < (1 + REDRAWN) / 2 else -size)
    return draw(values, min(max(place, 0), 1 - 1e-9))


class Population(Policy):
    at_rungs = "meeting"

    def remaining(self) -> int:
        return sum(trial.status == "stopped" for trial in self.trials) + self.unstarted()

    def is_winding_down(self) -> bool:
        return False  # those that wait at a meeting all go on after it

    def _rungs_for(self, config: Config, timeline: Timeline) -> list[int]:
        return self.rungs

    def _next_trial(self) -> Trial | None:
        if self.unstarted():
            return self._new_trial()
        live = [trial for trial in self.trials if trial.ended is None]
        level = min((len(trial.rungs) for trial in live), default=0)
        if level:
            self._breed(self.rungs[level - 1])
        return next((trial for trial in self.trials if trial.status == "stopped" and len(trial.rungs) == level), None)

    def _at_rung(self, trial: Trial, rung: int, report: Report) -> None:
        # The latest score and not the best, since it is the latest weights that a fork would go on from.
        assert report.score is not None
        trial.rungs.append((rung, trial.as_cost(report.score)))
        trial.status = "stopped"
        trial.save(self.out)

    def _breed(self, step: int) -> None:
        born = [trial for trial in self.trials if trial.parent and trial.changes[-1]["step"] == step]
        reached = [trial for trial in self.trials if step in dict(trial.rungs) and trial not in born]
        reached.sort(key=lambda trial: dict(trial.rungs)[step] or 0.0)
        replaced = max(int(len(reached) * REPLACED), 1) if len(reached) > 1 else 0
        # Trials that diverged or failed are replaced too.
        for number in range(len(born), self.proposals.total - len(reached) + replaced):
            born.append(self._child(reached[number % max(replaced, 1)], step))
        for child in born:
            if not forking.is_copied(child.folder(self.out)):
                parent = f"{self.out}/trials/{child.parent}"
                located = locating.Located(parent, f"{parent}/{checkpoints.name_of(step)}")
                forking.copy_run(located, child.folder(self.out), self.config_of(child))
        for loser in reached[len(reached) - replaced :]:
            if loser.ended is None:
                self._end(loser, "pruned")
                self._discard(loser)

    def _child(self, parent: Trial, step: int) -> Trial:
        space, number = self.search.space, len(self.trials)
        moved = {
            key: perturbed(space[key], value, self.config.seed, "perturb", number, key)
            for key, value in parent.params.items()
            if is_changeable(key)
        }
        child = Trial(
            trial_id(number), parent.params | moved, "stopped", step, parent.best, list(parent.rungs), parent=parent.id
        )
        child.start, child.changes = parent.start or parent.params, [*parent.changes, {"step": step, "set": moved}]
        child.save(self.out)
        self.trials.append(child)
        return child
