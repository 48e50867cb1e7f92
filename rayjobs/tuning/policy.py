"""A sweep's decisions: which trial runs next, which goes on, and when to stop. It knows nothing of Ray."""

from collections.abc import Iterator
from typing import Any

from rayjobs import checkpoints, runs, starting, storage
from rayjobs.callbacks import Callbacks
from rayjobs.config.loading import with_values
from rayjobs.config.schema import Config
from rayjobs.config.search import Search
from rayjobs.data.portions import Mapper
from rayjobs.display import Display, number
from rayjobs.engine.schedule import Timeline
from rayjobs.errors import RunFailed, UserError
from rayjobs.job import Job, Report, blame_for, run_length, stuck_at
from rayjobs.preparation import Preparation
from rayjobs.settings import seconds_of
from rayjobs.tuning.ledger import Ledger
from rayjobs.tuning.proposals import Proposals
from rayjobs.tuning.pruning import Ladder, matching_rungs, rungs_of, spent
from rayjobs.tuning.trials import Trial, load_trials, ranked, trial_id

FEW_FAILURES, MANY_FAILURES = 4, 10


class Policy:
    """Every decision follows from the trials' records, which are saved as they change. A paused trial's status is
    `pruned`, which it keeps unless it is promoted."""

    at_rungs = "pruning"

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
        preparation = Preparation(config, str(config.cache))
        self.prepared = self._prepare(preparation)
        if not self.prepared[2]:
            raise UserError(
                f"a sweep compares validation scores. Give sources.{config.main.name} valid files or a holdout."
            )
        # Epochs would give a trial with a smaller main share more steps.
        steps = run_length(config, self.prepared[1])
        self.config = with_values(config, {"train.steps": steps, "search": None})
        self.timeline = Timeline.of(preparation.task.phases(), steps, config.train.eval_every)
        self.rungs = rungs_of(search, self.timeline.evaluations())
        self.ledger = Ledger(out, self.config, search, starting.data_of(self.prepared))
        self.callbacks.start_sweep(out)
        self.trials = load_trials(out, search.space)
        self.winner = next(iter(ranked([trial for trial in self.trials if trial.status == "finished"])), None)
        self.users_error = False
        self._failed: list[Trial] = []
        self._stuck: dict[str, tuple[int, int]] = {}
        self._written: Trial | None = None
        self.queue = [trial for trial in self.trials if trial.status in ("running", "stopped", "failed")]
        for trial in self.queue:
            trial.status, trial.ended, trial.losses = "stopped", None, 0
        self.ladder = Ladder(self.trials, search.reduction, closing=lambda: not self.unstarted())

    def _prepare(self, preparation: Preparation) -> starting.Prepared:
        """Trials that agree on their encoding share one set of records, fixed for the whole sweep."""
        config = preparation.config
        files = [(source.train, source.valid) for source in config.sources.values()]
        key = repr((preparation.key, files, config.data, config.init_from.run))
        if key not in self._prepared:
            self._prepared[key] = starting.prepare(preparation, self.mapper)
        return self._prepared[key]

    def config_of(self, trial: Trial) -> Config:
        changes = [*(change.model_dump() for change in self.config.changes), *trial.changes]
        values = (trial.start or trial.params) | {"changes": sorted(changes, key=lambda change: change["step"])}
        return with_values(self.config, values, f"trial {trial.id}")

    # What runs next

    def reached_target(self) -> bool:
        """Then even the trials that are under way stop."""
        winner, target = self.winner, self.search.target
        return bool(winner and winner.cost is not None and target is not None and winner.cost <= winner.as_cost(target))

    def hopeless(self) -> bool:
        """Whether a fault seems to hit every trial: several failed, none got further, and no one value is to blame.
        Then none starts, unless one that is under way proves otherwise."""
        failed = self._failed
        if len(failed) < FEW_FAILURES or self.winner:
            return False
        if max(trial.step for trial in self.trials) > max(trial.step for trial in failed):
            return False
        varied = [key for key, each in self.search.space.items() if len(each.values) > 1]
        return len(failed) >= MANY_FAILURES or not any(
            all(trial.params[key] == failed[0].params[key] for trial in failed) for key in varied
        )

    def _out_of_time(self) -> bool:
        return self.search.time is not None and self.ledger.seconds >= seconds_of(self.search.time)

    def unstarted(self) -> int:
        """Once the time is spent, only as many start as it takes to have a winner."""
        if self._out_of_time() and any(trial.status not in ("diverged", "failed") for trial in self.trials):
            return 0
        return max(self.proposals.total - len(self.trials), 0)

    def _promotable(self) -> Iterator[Trial]:
        return self.ladder.promotable(0 if self.winner and self._out_of_time() else len(self.rungs))

    def remaining(self) -> int:
        """How many trials are known to need a slot."""
        return 0 if self.reached_target() else len(self.queue) + self.unstarted() + len(list(self._promotable()))

    def is_winding_down(self) -> bool:
        """Asked when there is nothing to start: whether the idle slots are then likely to stay idle."""
        return True

    def start_next(self) -> tuple[Trial, Job, list[int]] | None:
        """The next trial, its job and the rungs ahead of it; or None, if there is nothing to start for now."""
        while not (self.reached_target() or self.hopeless()) and (trial := self._next_trial()):
            trial.status, trial.error, trial.ended = "running", None, None
            trial.save(self.out)
            try:
                config = self.config_of(trial)
                state = starting.resumable_state(config, trial.folder(self.out))
                prepared = self._prepare(preparation := Preparation(config, str(config.cache)))
                job, _ = starting.open_run(config, trial.folder(self.out), prepared, resuming=state is not None)
            except (UserError, RunFailed) as error:
                self.hear(trial, Report("failed", error=str(error), blame=blame_for(error)))
                continue
            self.callbacks.start(job.out)
            timeline = Timeline.of(preparation.task.phases(), job.steps, config.train.eval_every)
            return trial, job, self._rungs_for(config, timeline)[len(trial.rungs) :]
        return None

    def _rungs_for(self, config: Config, timeline: Timeline) -> list[int]:
        if (config.schedule, timeline) == (self.config.schedule, self.timeline):
            return self.rungs
        shares = spent(self.config.schedule, self.timeline, self.rungs)
        return matching_rungs(self.search, shares, config.schedule, timeline)

    def _next_trial(self) -> Trial | None:
        if self.queue:
            return self.queue.pop(0)
        if trial := next(self._promotable(), None):
            if not trial.has_checkpoint:
                self._discard(trial)  # again, in case a kill cut that short. It will retrace its steps exactly
            return trial
        return self._new_trial() if self.unstarted() else None

    def _new_trial(self) -> Trial:
        self.trials.append(Trial(trial_id(len(self.trials)), self.proposals.next(self.trials)))
        return self.trials[-1]

    # What the trials report

    def hear(self, trial: Trial, report: Report, rung: int | None = None) -> bool:
        """Take a trial's report, made at `rung` or between two. Returns whether the trial goes on."""
        self.display.relay(report, f"trial {trial.id}: ")
        self.callbacks.log(trial.folder(self.out), report.lines)
        if report.status == "failed":
            if report.blame == "storage":  # it would hit the other trials too, and this one has done no wrong
                raise RunFailed(report.error)
            trial.error, self.users_error = report.error, report.blame == "input"
        else:
            trial.step, trial.best = report.step, report.best
        if report.status != "running":
            self._end(trial, report.status)
        elif rung is not None:
            self._at_rung(trial, rung, report)
        if self.winner is not self._written or self.ledger.is_stale(len(self.trials)):
            self.summarise("running")
        return trial.status == "running"

    def _at_rung(self, trial: Trial, rung: int, report: Report) -> None:
        # Patience or a searched share may have put it in another phase than the rest, with another metric.
        comparable = report.phase == self.timeline.phase_at(self.rungs[len(trial.rungs)])
        trial.rungs.append((rung, cost := trial.cost if comparable else None))
        self.ladder.arrive(trial, level := len(trial.rungs) - 1)
        if cost is None or self.ladder.goes_on(trial):
            return trial.save(self.out)
        self._end(trial, "pruned", "paused")
        for each in self.ladder.far_behind(level):
            if each.has_checkpoint:
                self._discard(each)

    def lost(self, trial: Trial) -> None:
        """Its slot is gone, so it goes back to the front of the queue."""
        trial.losses += 1
        step = max(checkpoints.published(trial.folder(self.out)), default=0)
        try:
            self._stuck[trial.id] = stuck_at(step, self._stuck.get(trial.id), self.config.resources.restarts)
        except RunFailed as error:
            self.hear(trial, Report("failed", error=str(error)))
            return
        self.display.say(f"trial {trial.id} lost its worker, and resumes from its last checkpoint")
        trial.status = "stopped"
        self.queue.insert(0, trial)

    def _end(self, trial: Trial, status: str, word: str | None = None) -> None:
        trial.status, trial.ended = status, self.ledger.seconds
        runs.update_summary(trial.folder(self.out), {"status": status, "error": trial.error})
        trial.save(self.out)
        self.callbacks.end(trial.folder(self.out))
        if status in ("diverged", "failed"):
            self.ladder.withdraw(trial)
        if status == "finished":
            self.winner = min(filter(None, (self.winner, trial)), key=lambda each: (each.cost, int(each.id)))
        elif status == "diverged":
            self._discard(trial)
        elif status == "failed":
            self.display.record(f"trial {trial.id}: {trial.error}")
            self._failed.append(trial)
        params = " ".join(f"{key}={number(value)}" for key, value in trial.params.items())
        score = f", {trial.best['metric']} {number(trial.value)}" if trial.best and trial.value is not None else ""
        self.display.progress(
            sum(each.ended is not None or bool(each.rungs) for each in self.trials),
            max(self.proposals.total, len(self.trials)),
            f"trial {trial.id} {word or status} at step {trial.step:,}{score}  {params}",
            notable=True,
        )

    def _discard(self, trial: Trial) -> None:
        """Delete a trial's checkpoints, once nothing points at them."""
        trial.best = trial.best and trial.best | {"checkpoint": None}
        trial.save(self.out)
        runs.update_summary(trial.folder(self.out), {"best": trial.best, "checkpoint": None})
        storage.remove(f"{trial.folder(self.out)}/checkpoints")

    # The sweep's own record

    def summarise(self, status: str) -> dict[str, Any]:
        if self.winner and self.winner is not self._written:
            self._written = self.winner
            # From its own folder, since that has the resources that it ran with.
            ran = runs.read_summary(self.winner.folder(self.out))["resources"]
            runs.write_config(self.out, with_values(self.config_of(self.winner), {"resources": ran}), "best.yaml")
        for trial in self.trials if status == "finished" else ():
            folder = f"{trial.folder(self.out)}/checkpoints"
            if trial.status in ("pruned", "diverged") and storage.exists(folder):
                self._discard(trial)
        facts = {"planned": self.proposals.total, "steps": self.config.train.steps, "rungs": self.rungs}
        return self.ledger.summarise({"status": status} | facts, self.trials, self.winner)

    def stop_running(self) -> None:
        for trial in self.trials:
            if trial.status == "running":
                summary = runs.read_summary(trial.folder(self.out))
                trial.status, trial.step = "stopped", summary.get("step", trial.step)
                trial.save(self.out)
                if summary.get("status") == "running":
                    runs.update_summary(trial.folder(self.out), {"status": "stopped"})
