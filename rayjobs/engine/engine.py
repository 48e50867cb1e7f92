"""The training loop. Every worker runs it alike, and rank 0 also writes."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from rayjobs import checkpoints, runs, workloads
from rayjobs.checkpoints import Checkpoint
from rayjobs.config.stages import Stages
from rayjobs.data.curves import Curve, value_at
from rayjobs.data.feed import Feed, Fetch, fetch_here
from rayjobs.data.planner import Deal, Position
from rayjobs.data.randomness import key_of
from rayjobs.engine.evaluation import Evaluator
from rayjobs.engine.gradients import Entry, Work
from rayjobs.engine.group import Group
from rayjobs.engine.guards import Knobs
from rayjobs.engine.history import finite
from rayjobs.engine.learner import Learner
from rayjobs.engine.progress import Progress
from rayjobs.engine.recorder import Recorder
from rayjobs.engine.schedule import Timeline, lr_factor
from rayjobs.engine.scoring import Score
from rayjobs.job import Job, Report, make_planner
from rayjobs.seeding import seed_everything
from rayjobs.settings import seconds_of
from rayjobs.task import Lane, Phase, Task, to_device

SUMMARY_SECONDS = 10


def knob_values(curves: Mapping[str, Curve], task: Task[Any, Any], step: int, epoch: int) -> dict[str, float]:
    """The curriculum once `step` steps and `epoch` passes are done."""
    return {
        name: task.snap(name, value_at(curve, step, epoch), getattr(curve, "amplitude", None))
        for name, curve in curves.items()
    }


class Engine:
    """One run. It starts from the newest checkpoint in the job's folder, if there is one."""

    def __init__(self, job: Job, group: Group, recorder: Recorder | None, fetch: Fetch = fetch_here) -> None:
        self.job = job
        self.config = config = job.config
        self.group = group
        self.recorder = recorder
        self.task = workloads.make_task(config, runs.read_state(job.out))
        self.timeline = Timeline.of(self.task.phases(), job.steps, config.train.eval_every)
        self.stages = Stages(config)
        self.planner = make_planner(config, job.train)
        latest: Checkpoint | None = group.share(recorder and recorder.latest)[0]
        self.learner = Learner(config, self.task, group, fresh=latest is None, parent=job.parent)
        self.evaluator = Evaluator(config, self.task, self.learner.model, group)
        self.report = Report("running")
        if latest:
            self.learner.load(latest)
            self.progress = Progress(**latest.contents["progress"])
            self.planner.position = Position.from_json(latest.contents["position"])
        else:
            self.progress = Progress(self.timeline.phases[0].name)
            self.learner.enter_phase(self.progress.phase, None)
            self._check_metric()
        self.saved_step = self.progress.step if latest else None
        self.diverged = False
        self.save_soon = False
        """Set on any worker, it has all of them save at the end of the next step."""
        self.lanes = group.lanes(config.batch.lanes)
        self.feed = Feed(self.planner, self.lanes, job.steps, fetch)
        self._entries: list[tuple[int, Entry]] = []
        self._trace: list[dict[str, Any]] = []
        self._clock = self._saved_at = self._summarised_at = time.monotonic()

    def _check_metric(self) -> None:
        """A misspelt `train.metric` is to show now, and not at the first evaluation."""
        last = self.timeline.phases[-1]
        score = Score.of(self.config, self.task, last, last=True)
        names = {name.rpartition("/")[2] for name in score.weights}
        if self.job.valid and self.job.steps and not names <= {"loss", last.metric, self.task.metric, *self.task.modes}:
            found = replace(self.evaluator, most_batches=1).run(self.job.valid, "valid", 0, last.name)
            if not score.weights.keys() <= found.keys():
                score.value(self.evaluator.run(self.job.valid, "valid", 0, last.name))

    def advance(self, until: int, pause: Callable[[], bool] = lambda: False) -> Report:
        """Train up to step `until` and save; or to the end; or until any worker's `pause` says so."""
        train, progress = self.config.train, self.progress
        if not self.job.steps and self.saved_step is None:
            self._log({}, evaluate=True)
            self.save()
        paused = False
        while self.status == "running" and progress.step < until and not paused:
            if self._phase_over():
                self._next_phase()
            line, paused = self._step(lambda: pause() or self._time_to_save())
            evaluate = self._phase_over() or (progress.step - progress.phase_start) % self.timeline.eval_every == 0
            if evaluate or progress.step % train.log_every == 0:
                self._log(line, evaluate=evaluate)
            if evaluate or (isinstance(train.save_every, int) and progress.step % train.save_every == 0):
                self.save()
        if any(self.group.share(self._time_to_save())) or progress.step >= until:
            self.save()
        return self._hand_over(settled=progress.step >= until)

    def _step(self, pause: Callable[[], bool]) -> tuple[dict[str, Any], bool]:
        """One optimiser update. Returns the settings that it ran with, and whether to pause."""
        progress, phase, epoch = self.progress, self.phase, self.planner.epoch
        config, within = self.stages.at(progress.step), progress.step - progress.phase_start
        turn = phase.turns[within % len(phase.turns)]
        optimizer, length = config.optimizer.each.get(turn, config.optimizer), self.timeline.lengths[phase.name]
        factor = lr_factor(config.schedule, within + 1, length, epoch - progress.phase_start_epoch)
        lr = optimizer.lr * phase.lr_scale * factor
        knobs, ratios = knob_values(config.curriculum, self.task, progress.step, epoch), self.planner.ratios()
        deals = self.planner.next_step()
        progress.step += 1
        works = [work for lane in self.lanes if (work := self._build(lane, deals[lane], knobs, turn))]
        lanes = Counter(deal.source for deal in deals)
        entries, paused = self.learner.update(turn, works, lanes, lr, optimizer.clip, pause)
        self._entries += [(progress.step, entry) for entry in entries]
        line = {"lr": lr, "epoch": epoch, **{f"curriculum/{name}": value for name, value in knobs.items()}}
        return line | {f"ratio/{name}": ratio for name, ratio in ratios.items() if len(ratios) > 1}, paused

    def _build(self, number: int, deal: Deal, knobs: dict[str, float], turn: str) -> Work | None:
        step, device = self.progress.step, self.group.device
        records = self.feed.records(deal)
        if self.config.train.trace:
            numbers = records.numbers.tolist() if records else []
            self._trace.append(
                {"step": step, "lane": number, "source": deal.source, "records": numbers}
                | ({"knobs": knobs} if knobs else {})
            )
        if records is None:
            return None
        key = key_of(self.config.seed, step, number)
        seed_everything(key, device)
        rng = np.random.default_rng(key_of(key, "batch"))
        knobs = Knobs(knobs, self.task.knobs)
        lane = Lane(self.config.sources[deal.source], "train", rng, step, knobs, self.progress.phase, turn)
        batch = self.task.collate(records, lane)
        count = float(self.task.count(records, batch))
        return Work(number, lane, to_device(batch, device), count, key_of(key, "loss")) if count else None

    @property
    def phase(self) -> Phase:
        return self.timeline.named(self.progress.phase)

    @property
    def status(self) -> str:
        if self.diverged:
            return "diverged"
        return "finished" if self._phase_over() and self.phase is self.timeline.phases[-1] else "running"

    def _phase_over(self) -> bool:
        progress = self.progress
        out_of_patience = progress.stale >= (self.config.train.patience or math.inf)
        return out_of_patience or progress.step - progress.phase_start >= self.timeline.lengths[progress.phase]

    def _next_phase(self) -> None:
        progress, phases = self.progress, self.timeline.phases
        if self.recorder:
            self.recorder.wait()
        self.group.share("the best checkpoint is written")
        best = progress.best and Checkpoint.open(f"{self.job.out}/{progress.best['checkpoint']}")
        progress.phase = phases[phases.index(self.phase) + 1].name
        progress.phase_start, progress.phase_start_epoch, progress.stale = progress.step, self.planner.epoch, 0
        self.learner.enter_phase(progress.phase, best or None)

    def _collect(self) -> None:
        """Bring the losses from the device and the other workers. They are added in (step, lane) order, so the
        sums do not depend on when this is called."""
        entries = [(step, lane, name, float(total), float(count)) for step, (lane, name, total, count) in self._entries]
        shared = self.group.share((entries, self._trace, self.feed.served.copy()))
        self.feed.served.clear()
        self.planner.position.examples += sum(served["examples"] for _, _, served in shared)
        self.planner.position.tokens += sum(served["tokens"] for _, _, served in shared)
        self._entries, self._trace = [], []
        for _, _, name, total, count in sorted(entry for theirs, _, _ in shared for entry in theirs):
            mean = self.progress.means.setdefault(name, [0.0, 0.0])
            mean[0] += total
            mean[1] += count
        self.diverged |= not math.isfinite(self.progress.means.get("loss", [0.0])[0])
        if self.recorder:
            self.recorder.history.trace(
                sorted(
                    (line for _, theirs, _ in shared for line in theirs), key=lambda line: (line["step"], line["lane"])
                )
            )
        self._tick()

    def _tick(self) -> None:
        now = time.monotonic()
        self.progress.seconds, self._clock = self.progress.seconds + now - self._clock, now

    def _log(self, settings: dict[str, Any], *, evaluate: bool) -> None:
        progress, position = self.progress, self.planner.position
        self._collect()
        metrics = self._evaluate() if evaluate and not self.diverged else {}
        self._tick()
        means = {name: total / count for name, (total, count) in progress.means.items() if count}
        line = {"step": progress.step, **means, **settings, "examples": position.examples, "tokens": position.tokens}
        line |= {f"batches/{name}": count for name, count in position.batches.items() if len(position.batches) > 1}
        line |= {"phase": progress.phase} if len(self.task.phases()) > 1 else {}
        line |= {"seconds": round(progress.seconds, 3)} | {f"valid/{name}": value for name, value in metrics.items()}
        progress.means = {}
        self.report.lines.append(line)
        if self.recorder:
            self.recorder.history.log(line)

    def _evaluate(self) -> dict[str, Any]:
        """Validate, and keep track of the best. Without validation records the latest weights count as best."""
        progress = self.progress
        score = Score.of(self.config, self.task, self.phase, last=self.phase is self.timeline.phases[-1])
        # Uncompiled, as `rayjobs eval` is: decoding would compile anew for each length.
        with self.learner.average.applied(), torch.compiler.set_stance("force_eager"):
            metrics = self.evaluator.run(self.job.valid, "valid", progress.step, progress.phase)
        value = progress.score = score.value(metrics) if self.job.valid else None
        if not self.learner.is_finite() or (value is not None and not math.isfinite(value)):
            self.diverged = True
        elif value is None or not progress.best or score.beats(value, progress.best["value"]):
            where = {"step": progress.step, "checkpoint": checkpoints.name_of(progress.step)}
            progress.bests[progress.phase] = where | {
                "metric": score.name,
                "mode": score.mode,
                "value": value,
                "metrics": finite(metrics),
            }
            progress.stale = 0
        else:
            progress.stale += 1
        return metrics

    def _time_to_save(self) -> bool:
        every = self.config.train.save_every
        return self.save_soon or (isinstance(every, str) and time.monotonic() - self._saved_at >= seconds_of(every))

    def save(self) -> None:
        """Write a checkpoint of this step, unless there is one or the run has diverged. All workers call it."""
        self._saved_at, self.save_soon = time.monotonic(), False
        if self.saved_step == self.progress.step:
            return
        self._collect()
        self.diverged |= not self.learner.is_finite()
        if self.diverged:
            return
        self.saved_step = self.progress.step
        if self.recorder:
            files, training = self.learner.snapshot()
            contents = {
                "progress": asdict(self.progress),
                "position": asdict(self.planner.position),
                "training": training,
            }
            self.recorder.save(self.progress.step, files, contents, self._summary())
            self._summarised_at = time.monotonic()

    def _summary(self) -> dict[str, Any]:
        progress, planner = self.progress, self.planner
        sources = {
            name: {
                "records": store.records,
                "skipped": store.noted("skipped"),
                "cut": store.noted("cut"),
                "batches": planner.position.batches[name],
                "passes": round(planner.passes(name), 4),
            }
            for name, store in self.job.train.items()
        }
        summary = {"status": self.status, "step": progress.step, "seconds": round(progress.seconds, 3)}
        summary |= {"best": progress.best, "sources": sources, "workers": self.group.size}
        return summary | ({"phases": progress.bests} if len(self.timeline.phases) > 1 else {})

    def _hand_over(self, *, settled: bool) -> Report:
        """What happened since the last report. Where the host may act on it, the folder is up to date first."""
        if recorder := self.recorder:
            ended = self.status != "running"
            if ended or (recorder.idle and time.monotonic() - self._summarised_at > SUMMARY_SECONDS):
                recorder.summarise(self._summary())
                self._summarised_at = time.monotonic()
            if ended or settled:
                recorder.wait()
            while recorder.notices:
                self.report.notices.append(recorder.notices.pop(0))
        self.group.share("written")
        report, self.report = self.report, Report("running")
        report.status, report.step, report.best = self.status, self.progress.step, self.progress.best
        report.score, report.phase = self.progress.score, self.progress.phase
        return report
