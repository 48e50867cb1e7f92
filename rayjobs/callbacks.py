"""Callbacks: a user's code that follows runs as they go. They run in the command's own process, never on a worker."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from rayjobs import checkpoints, runs, storage
from rayjobs.errors import UserError
from rayjobs.tracking.follower import Follower


@dataclass(frozen=True)
class Sweep:
    id: str
    name: str
    folder: str


@dataclass(frozen=True)
class Run:
    """A run, or one trial of a sweep."""

    id: str
    """32 hexadecimal digits, the same after every restart. A fork has its own."""
    name: str
    folder: str
    settings: dict[str, Any]
    """The experiment's settings by dotted key, without paths."""
    sweep: Sweep | None = None


class Callback:
    """Subclass this. In a sweep, one callback follows several runs at once."""

    background: ClassVar[bool] = False
    """Be called in a thread of its own, so that training never waits. It must then leave the global random generators
    alone, which a run in this process draws from."""

    def start(self, run: Run) -> int | None:
        """A run starts or resumes. Return the last step that you hold, or -1, to get every logged step after it."""
        return None

    def log(self, run: Run, line: dict[str, Any]) -> None:
        """A line of `metrics.jsonl`. Steps only rise, also where lost workers make the run repeat some."""

    def log_many(self, run: Run, lines: list[dict[str, Any]]) -> None:
        """The lines since the last call. Override this instead of `log` to send them together."""
        for line in lines:
            self.log(run, line)

    def end(self, run: Run, summary: dict[str, Any]) -> None:
        """The run has ended or stopped, and this is its `summary.json`."""

    def end_sweep(self, sweep: Sweep, summary: dict[str, Any]) -> None:
        """The sweep has ended or stopped, after its trials."""


def _id_of(experiment: dict[str, Any]) -> str:
    """A folder that has no checkpoint yet may start again as another experiment, and that is another run."""
    identity = json.dumps([experiment.get(key) for key in ("id", "settings", "data")], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _run_in(folder: str, sweep: Sweep | None) -> Run:
    experiment, name = runs.read_experiment(folder) or {}, folder.rpartition("/")[2]
    return Run(_id_of(experiment), f"{sweep.name}/{name}" if sweep else name, folder, experiment["settings"], sweep)


def _last_summary(folder: str) -> dict[str, Any]:
    summary = runs.read_summary(folder)
    return summary | {"status": "stopped"} if summary.get("status", "running") == "running" else summary


class Callbacks:
    """Tells a command's callbacks about its runs."""

    def __init__(self, callbacks: Sequence[Callback], say: Callable[[str], None]) -> None:
        for each in callbacks:
            if not isinstance(each, Callback):
                raise UserError(f"callbacks: give instances of rayjobs.Callback's subclasses, not {each!r}.")
        self._followers = [Follower(callback, say) for callback in callbacks]
        self._open: dict[str, Run] = {}
        self._ended: set[str] = set()
        self._sweep: Sweep | None = None

    def start_sweep(self, folder: str) -> None:
        if self._followers:
            self._sweep = Sweep(_id_of(runs.read_experiment(folder) or {}), folder.rpartition("/")[2], folder)

    def start(self, folder: str) -> None:
        if not self._followers or folder in self._open:
            return
        run = self._open[folder] = _run_in(folder, self._sweep)
        saved = max(checkpoints.published(folder), default=-1)
        for follower in self._followers:
            follower.start(run, saved)

    def log(self, folder: str, lines: Sequence[dict[str, Any]]) -> None:
        if lines and folder in self._open:
            for follower in self._followers:
                follower.log(self._open[folder], lines)

    def end(self, folder: str) -> None:
        if run := self._open.pop(folder, None):
            self._ended.add(folder)
            with suppress(OSError):  # the storage may be what ended the run
                summary = _last_summary(folder)
                for follower in self._followers:
                    follower.end(run, summary)

    def close(self) -> None:
        for folder in list(self._open):
            self.end(folder)
        if self._sweep:
            with suppress(OSError):
                self._end_sweep(self._sweep)
        for follower in self._followers:
            follower.close()

    def _end_sweep(self, sweep: Sweep) -> None:
        """An ended trial never starts again, so this is the time for any whose end a kill or an outage kept back."""
        trials = [f"{sweep.folder}/trials/{name}" for name in sorted(storage.listing(f"{sweep.folder}/trials"))]
        for follower in self._followers:
            for folder in trials:
                if folder not in self._ended and follower.is_owed(folder):
                    run, summary = _run_in(folder, sweep), _last_summary(folder)
                    follower.start(run, summary.get("step", -1))
                    follower.end(run, summary)
            follower.end_sweep(sweep, _last_summary(sweep.folder))
