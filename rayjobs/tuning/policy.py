"""A sweep's decisions: which trial runs next, which goes on, and when to stop. It knows nothing of Ray."""

import json
import time
from typing import Any

from rayjobs import runs, starting, storage
from rayjobs.callbacks import Callbacks
from rayjobs.config.loading import with_values
from rayjobs.config.schema import Config
from rayjobs.config.search import Search
from rayjobs.data.portions import Mapper
from rayjobs.display import Display, number
from rayjobs.engine.schedule import Timeline
from rayjobs.errors import RunFailed, UserError
from rayjobs.job import Job, Report, run_length
from rayjobs.preparation import Preparation
from rayjobs.settings import seconds_of
from rayjobs.tuning.proposals import Proposals
from rayjobs.tuning.pruning import rungs_of, survives
from rayjobs.tuning.trials import Trial, load_trials, ranked, trial_id

SUMMARY_SECONDS = 2
FEW_FAILURES, MANY_FAILURES = 4, 10
RULE = "the best evaluation of each trial that ran to its end"


class Policy:
    pauses = False
    """Whether a trial gives up its slot at each rung."""

    def __init__(
        self,
        config: Config,
        search: Search,
        out: str,
        display: Display,
        mapper: Mapper,
        callbacks: Callbacks | None = None,
    ) -> None:
        """Prepare the data, and take up whatever an earlier command left in `out`."""
        self.search = search
        self.out = out
        self.display = display
        self.mapper = mapper
        self.callbacks = callbacks or Callbacks([], display.say)
        self.proposals = Proposals(config, search)
        self._prepared: dict[str, starting.Prepared] = {}
        preparation = starting.checked_preparation(config, str(config.cache))
        self.prepared = self._prepare(preparation)
        if not self.prepared[2]:
            raise UserError(
                f"a sweep compares validation scores. Give sources.{config.main.name} valid files or a holdout."
            )
        # Epochs would give a trial with a smaller main share more steps.
        steps = run_length(config, self.prepared[1])
        self.config = with_values(config, {"train.steps": steps, "search": None})
        self.rungs = rungs_of(
            search, Timeline.of(preparation.task.phases(), steps, config.train.eval_every).evaluations()
        )
        self._claim(steps)
        self.trials = load_trials(out)
        self.users_error = False
        self._written: Trial | None = None
        self._seconds_before, self._started, self._summarised = (
            runs.read_summary(out).get("seconds", 0),
            time.monotonic(),
            0.0,
        )
        self.queue = [trial for trial in self.trials if trial.status in ("running", "stopped", "failed")]
        for trial in self.queue:
            trial.status, trial.ended, trial.losses = "stopped", None, 0

    def _claim(self, steps: int) -> None:
        search = self.search.model_dump(
            mode="json", exclude={"concurrency", "target", "time", "space"} | (set() if self.pauses else {"trials"})
        )
        settings = runs.settings_of(self.config) | {f"search.{key}": value for key, value in search.items()}
        settings |= {f"search.space.{key}": each.model_dump() for key, each in self.search.space.items()}
        now = json.loads(
            json.dumps({"settings": settings | {"train.steps": steps}, "data": starting.data_of(self.prepared)})
        )
        before = runs.read_experiment(self.out)
        if before and "state" in before:
            raise UserError(f"{self.out} holds a run. Resume it with `rayjobs train`, or choose another --out.")
        if before and storage.exists(f"{self.out}/trials"):
            runs.refuse_changes(self.out, before["settings"] | before["data"], now["settings"] | now["data"])
        runs.write_experiment(self.out, now)
        runs.mark_as_mine(self.out)

    def _prepare(self, preparation: Preparation) -> starting.Prepared:
        """Trials that agree on their encoding share one set of records, fixed for the whole sweep."""
        config = preparation.config
        files = [(source.train, source.valid) for source in config.sources.values()]
        key = repr((preparation.key, files, config.data, config.init_from.run))
        if key not in self._prepared:
            self._prepared[key] = starting.prepare(preparation, self.mapper)
        return self._prepared[key]

    @property
    def seconds(self) -> float:
        return round(self._seconds_before + time.monotonic() - self._started, 3)

    def winner(self) -> Trial | None:
        return next(iter(ranked([trial for trial in self.trials if trial.status == "finished"])), None)

    def out_of_budget(self) -> bool:
        """Whether the target is reached or the time is spent. Either way there must be a winner to show."""
        if not (winner := self.winner()) or not (best := winner.best):
            return False
        target = self.search.target
        reached = target is not None and winner.as_cost(best["value"]) <= winner.as_cost(target)
        return reached or (self.search.time is not None and self.seconds >= seconds_of(self.search.time))

    def remaining(self) -> int:
        """How many more trials there are to start."""
        return len(self.queue) + (0 if self.out_of_budget() else max(self.proposals.total - len(self.trials), 0))

    def hopeless(self) -> bool:
        """Whether a fault seems to hit every trial: several failed, none got further, and no one value is to blame."""
        failed = [trial for trial in self.trials if trial.status == "failed"]
        if len(failed) < FEW_FAILURES:
            return False
        furthest = max(trial.step for trial in failed)
        if any(trial.status == "finished" or trial.step > furthest for trial in self.trials):
            return False
        varied = [key for key, each in self.search.space.items() if len(each.values) > 1]
        return len(failed) >= MANY_FAILURES or not any(
            all(trial.params[key] == failed[0].params[key] for trial in failed) for key in varied
        )

    def start_next(self) -> tuple[Trial, Job, list[int]] | None:
        """The next trial, its job and the rungs ahead of it; or None, if there is nothing to start for now."""
        while not self.hopeless() and (trial := self._next_trial()):
            trial.status, trial.error = "running", None
            trial.save(self.out)
            try:
                config = self.config_of(trial)
                state = starting.resumable_state(config, trial.folder(self.out))
                prepared = self._prepare(Preparation(config, str(config.cache)))
                job, _ = starting.open_run(config, trial.folder(self.out), prepared, resuming=state is not None)
            except (UserError, RunFailed) as error:
                self.hear(trial, Report("failed", error=str(error), users_error=isinstance(error, UserError)))
                continue
            self.callbacks.start(job.out, self.out)
            reached = {step for step, _ in trial.rungs}
            return trial, job, [rung for rung in self.rungs if rung not in reached and rung < job.steps]
        return None

    def _next_trial(self) -> Trial | None:
        if self.queue:
            return self.queue.pop(0)
        if self.remaining():
            return self._new_trial()
        pruned = [trial for trial in self.trials if trial.status == "pruned"]
        if pruned and not any(trial.status in ("finished", "running") for trial in self.trials):
            # Every trial that was let through diverged or failed, so the best of the rest runs to its end.
            trial = ranked(pruned)[0]
            trial.rungs += [(rung, trial.rungs[-1][1]) for rung in self.rungs[len(trial.rungs) :]]
            trial.ended = None
            return trial
        return None

    def _new_trial(self) -> Trial:
        self.trials.append(Trial(trial_id(len(self.trials)), self.proposals.next(self.trials)))
        return self.trials[-1]

    def config_of(self, trial: Trial) -> Config:
        changes = [*(change.model_dump() for change in self.config.changes), *trial.changes]
        values = (trial.start or trial.params) | {"changes": sorted(changes, key=lambda change: change["step"])}
        return with_values(self.config, values, f"trial {trial.id}")

    def _at_rung(self, trial: Trial, rung: int, report: Report) -> str:
        """The trial's status from here."""
        assert trial.cost is not None
        trial.rungs.append((rung, trial.cost))
        return "running" if survives(trial, self.trials, self.search.reduction) else "pruned"

    def hear(self, trial: Trial, report: Report, rung: int | None = None) -> bool:
        """Take a trial's report, made at `rung` or between two. Returns whether the trial goes on."""
        self.display.relay(report, f"trial {trial.id}: ")
        self.callbacks.log(trial.folder(self.out), report.lines)
        if report.status == "failed":
            trial.error, self.users_error = report.error, report.users_error
        else:
            trial.step, trial.best = report.step, report.best
        status = report.status
        if status == "running" and rung is not None and trial.cost is not None:
            status = self._at_rung(trial, rung, report)
            if status in ("running", "stopped"):
                trial.status = status
                trial.save(self.out)
        if status not in ("running", "stopped"):
            self._end(trial, status)
        self.summarise("running")
        return status == "running"

    def lost(self, trial: Trial) -> None:
        """Its slot is gone, so it goes back to the front of the queue."""
        trial.losses += 1
        if trial.losses > self.config.resources.restarts:
            self.hear(
                trial,
                Report("failed", error=f"its worker was lost {trial.losses} times; it may be running out of memory."),
            )
            return
        self.display.say(f"trial {trial.id} lost its worker, and resumes from its last checkpoint")
        trial.status = "stopped"
        self.queue.insert(0, trial)

    def _end(self, trial: Trial, status: str) -> None:
        trial.status, trial.ended = status, self.seconds
        changes: dict[str, Any] = {"status": status, "error": trial.error}
        if discarded := status in ("pruned", "diverged"):
            trial.best = trial.best and trial.best | {"checkpoint": None}
            changes |= {"best": trial.best, "checkpoint": None}
        trial.save(self.out)
        runs.update_summary(trial.folder(self.out), changes)
        self.callbacks.end(trial.folder(self.out))
        if discarded:
            storage.remove(f"{trial.folder(self.out)}/checkpoints")
        if trial is self.winner():
            self._summarised = 0.0
        if trial.error:
            self.display.record(f"trial {trial.id}: {trial.error}")
        params = " ".join(f"{key}={number(value)}" for key, value in trial.params.items())
        score = f", {trial.best['metric']} {number(trial.value)}" if trial.best and trial.value is not None else ""
        done = sum(each.ended is not None for each in self.trials)
        self.display.progress(
            done,
            max(self.proposals.total, len(self.trials)),
            f"trial {trial.id} {status} at step {trial.step:,}{score}  {params}",
            notable=True,
        )

    def summarise(self, status: str) -> dict[str, Any] | None:
        """Write the sweep's summary; while it runs, only every few seconds."""
        if status == "running" and time.monotonic() - self._summarised < SUMMARY_SECONDS:
            return None
        self._summarised = time.monotonic()
        best = None
        if (winner := self.winner()) and winner.best:
            if winner is not self._written:
                self._written = winner
                # From its own folder, since that has the resources that it ran with.
                ran = runs.read_summary(winner.folder(self.out))["resources"]
                runs.write_config(self.out, with_values(self.config_of(winner), {"resources": ran}), "best.yaml")
            best = {
                "id": winner.id,
                "params": winner.params,
                "parent": winner.parent,
                **winner.best,
                "checkpoint": f"trials/{winner.id}/{winner.best['checkpoint']}",
            }
        trials = [
            {"id": each.id, "params": each.params, "status": each.status, "step": each.step, "value": each.value}
            | {
                "metrics": each.best and each.best["metrics"],
                "ended": each.ended,
                "parent": each.parent,
                "error": each.error,
            }
            for each in self.trials
        ]
        summary = {
            "status": status,
            "error": None,
            "seconds": self.seconds,
            "planned": self.proposals.total,
            "steps": self.config.train.steps,
        }
        return runs.update_summary(
            self.out, summary | {"rungs": self.rungs, "ranking": RULE, "best": best, "trials": trials}
        )

    def stop_running(self) -> None:
        for trial in self.trials:
            if trial.status == "running":
                summary = runs.read_summary(trial.folder(self.out))
                trial.status, trial.step = "stopped", summary.get("step", trial.step)
                trial.save(self.out)
                if summary.get("status") == "running":
                    runs.update_summary(trial.folder(self.out), {"status": "stopped"})
