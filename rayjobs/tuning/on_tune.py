"""Running a sweep's policy on Ray Tune: a searcher and a scheduler that defer to it, and the gangs that it lends."""

import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, TypeVar
from unittest.mock import patch

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

from rayjobs.config.schema import Resources
from rayjobs.hosts.capacity import worker_needs
from rayjobs.hosts.gang import Gang, packed
from rayjobs.hosts.waiting import Waiting
from rayjobs.tuning.policy import Policy
from rayjobs.tuning.slot import Assignment, Slot
from rayjobs.tuning.trials import Trial

T = TypeVar("T")
_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # the trials' records are the sweep's state, and Tune's is never read
    "RAY_AIR_NEW_OUTPUT": "0",
}


class _Dispatch(Searcher):
    """Each Tune trial is one turn of one of our trials in a slot. One that is promoted, or has lost its slot, gets
    another turn."""

    def __init__(self, policy: Policy, resources: Resources, stop: Callable[[], bool]) -> None:
        super().__init__()
        self.policy = policy
        self.resources = resources
        self.stop = stop
        self.error: BaseException | None = None
        self.turns: dict[str, tuple[Trial, Assignment, Gang | None]] = {}
        self.gangs: list[Gang] = []
        self.dismissed: list[Gang] = []
        self.heard: set[str] = set()
        """The turns that have reported, and so have a slot."""
        self.heard_lately = False

    def stopping(self) -> bool:
        return self.error is not None or self.stop() or self.policy.reached_target()

    def ask(self, method: Callable[..., T], *arguments: Any) -> T | None:
        """Call the policy. Its error ends the sweep in good order; Tune would wrap it and leave trials unsaved."""
        try:
            return method(*arguments)
        except Exception as error:
            self.error = self.error or error
            return None

    def suggest(self, trial_id: str) -> Any:
        if self.stopping() or not (started := self.ask(self.policy.start_next)):
            winding_down = self.turns and self.policy.is_winding_down()
            for idle in self._idle_gangs() if winding_down else []:  # let their nodes go
                self.gangs.remove(idle)
                self.dismissed.append(idle)
                idle.dismiss()
            return None if self.turns else Searcher.FINISHED
        trial, job, rungs = started
        gang: Gang | None = None
        if self.resources.worker_range[1] > 1:
            if not self._idle_gangs():
                self.gangs.append(Gang(self.resources))
            gang = self._idle_gangs()[0]
        assignment = Assignment(packed(job), job.steps, tuple(rungs), gang.line if gang else None)
        self.turns[trial_id] = trial, assignment, gang
        return {"assignment": assignment}

    def idle(self) -> bool:
        """Whether trials wait and none has workers."""
        busy, self.heard_lately = self.heard_lately or bool(self.heard and not self.gangs), False
        return bool(self.turns) and not busy and not any(gang.serving() for gang in list(self.gangs))

    def _idle_gangs(self) -> list[Gang]:
        return [
            gang for gang in self.gangs if gang.alive and all(gang is not lent for _, _, lent in self.turns.values())
        ]

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        trial, assignment, _ = self.turns.pop(trial_id)
        assignment.take_job()
        self.heard.discard(trial_id)
        if error and not self.stopping():
            self.ask(self.policy.lost, trial)

    def close_gangs(self, *, patient: bool) -> None:
        for gang in self.gangs + self.dismissed:
            gang.close(patient=patient)

    def save(self, checkpoint_path: str) -> None:
        """Nothing to save: see `_TUNE_SETTINGS`."""


class _Pruner(FIFOScheduler):
    """A pause is a STOP to Tune, whose own PAUSE would copy a checkpoint and may replace the warm actor."""

    def __init__(self, dispatch: _Dispatch) -> None:
        super().__init__()
        self.dispatch = dispatch

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self.dispatch.heard.add(trial.trial_id)
        self.dispatch.heard_lately = True
        ours, outcome = self.dispatch.turns[trial.trial_id][0], result["outcome"]
        goes_on = self.dispatch.ask(self.dispatch.policy.hear, ours, outcome.report, outcome.rung)
        return self.CONTINUE if goes_on else self.STOP


class _Stopper(tune.Stopper):
    def __init__(self, stopping: Callable[[], bool]) -> None:
        self.stopping = stopping

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.stopping()

    def __deepcopy__(self, memo: Any) -> "_Stopper":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.stopper.NoopStopper, ()  # Tune pickles its own state at the end


def run_on_tune(policy: Policy, resources: Resources, slots: int, stop: Callable[[], bool], *, attached: bool) -> None:
    """Until the policy has nothing more to start, or `stop` says so."""
    dispatch, waiting = _Dispatch(policy, resources, stop), Waiting(resources, policy.display)
    # A slot that only passes messages to a gang holds none of the CPUs that the gangs need.
    needs = worker_needs(resources) if resources.worker_range[1] == 1 else {"node:__internal_head__": 0.001}
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rayjobs-", ignore_cleanup_errors=True))
        stack.enter_context(patch.dict(os.environ, _TUNE_SETTINGS))
        stack.enter_context(patch("ray.tune.tune.ExperimentAnalysis"))  # it would read back files that we never use
        stack.callback(dispatch.close_gangs, patient=attached)
        # In a thread, where Tune leaves SIGINT alone.
        running = stack.enter_context(ThreadPoolExecutor(1)).submit(
            tune.run,
            Slot,
            name="sweep",
            storage_path=scratch,
            num_samples=-1,
            search_alg=ConcurrencyLimiter(dispatch, slots),
            scheduler=_Pruner(dispatch),
            stop=_Stopper(dispatch.stopping),
            resources_per_trial=tune.PlacementGroupFactory([needs]),
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
        try:
            while not wait([running], timeout=0.1).done:
                waiting.check(dispatch.idle)
        except BaseException as error:
            dispatch.error = error
            raise
        running.result()
        for trial, assignment, gang in dispatch.turns.values():
            if gang and trial.status == "running":
                gang.save(assignment.job)
        if dispatch.error:
            raise dispatch.error
