"""A slot: a Tune trainable whose actor, with its imports and corpora, is reused from trial to trial."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray import tune

from rayjobs.hosts.gang import Line
from rayjobs.hosts.importing import importing_for_good
from rayjobs.job import Instruction, Report

if TYPE_CHECKING:
    from rayjobs.hosts.remote_worker import RemoteWorker

STRETCH_SECONDS = 1.0


@dataclass(repr=False, eq=False)
class Assignment:
    """Opaque to Tune, which would otherwise walk, print and log all that a config holds."""

    job: bytes
    steps: int
    rungs: tuple[int, ...]
    gang: Line | None

    def take_job(self) -> bytes:
        """Tune keeps every turn's config and echoes it in every result, and a notebook's job may hold its data."""
        job, self.job = self.job, b""
        return job

    def __deepcopy__(self, memo: Any) -> "Assignment":
        return self


@dataclass(frozen=True)
class Outcome:
    report: Report
    rung: int | None


class Slot(tune.Trainable):
    """A one-worker trial runs in this actor. A larger one runs on the gang that it was lent."""

    worker: "RemoteWorker | None" = None

    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.assignment: Assignment = new_config["assignment"]
        self.job = self.assignment.take_job()
        self.rungs = list(self.assignment.rungs)
        return True

    def step(self) -> dict[str, Any]:
        report = self._run(Instruction(self.rungs[0] if self.rungs else self.assignment.steps, STRETCH_SECONDS))
        rung = self.rungs.pop(0) if self.rungs and report.step >= self.rungs[0] else None
        return {"outcome": Outcome(report, rung), "step": report.step}

    def _run(self, instruction: Instruction) -> Report:
        if self.assignment.gang:
            return self.assignment.gang.ask(self.job, instruction)
        if not self.worker:
            with importing_for_good():
                from rayjobs.engine.device import local_device
                from rayjobs.engine.group import Group
                from rayjobs.hosts.remote_worker import RemoteWorker

            device = local_device(self.trial_resources.required_resources.get("GPU", 0))
            self.worker = RemoteWorker(Group(device))
        return self.worker.run(self.job, instruction)

    def cleanup(self) -> None:
        """The sweep is being stopped, so a trial that is under way is saved."""
        if self.worker and (engine := self.worker.engine):
            if engine.saved_step != engine.progress.step:  # at a rung it is saved, and may be pruned and cleared
                self._run(Instruction(0))
            self.worker.close()
