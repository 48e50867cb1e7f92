"""Callbacks: a user's code that follows runs as they go. They run in the command's own process, never on a worker."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayjobs import runs, storage
from rayjobs.errors import users_traceback


@dataclass(frozen=True)
class Sweep:
    id: str
    name: str
    folder: str


@dataclass(frozen=True)
class Run:
    """A run, or one trial of a sweep."""

    id: str
    """32 hexadecimal digits, the same after every restart."""
    name: str
    folder: str
    settings: dict[str, Any]
    """The experiment's settings by dotted key, without paths."""
    sweep: Sweep | None = None


class Callback:
    """Subclass this. In a sweep, one callback follows several runs at once."""

    def start(self, run: Run) -> int | None:
        """A run starts or resumes. Return the last step that you hold, to be given every logged step after it."""
        return None

    def log(self, run: Run, line: dict[str, Any]) -> None:
        """A line of `metrics.jsonl`. Steps only rise, also where lost workers make the run repeat some."""

    def end(self, run: Run, summary: dict[str, Any]) -> None:
        """The run has ended or stopped, and this is its `summary.json`."""


class Callbacks:
    """One that raises is reported and dropped for that run, since a tracker's outage must cost no training."""

    def __init__(self, callbacks: Sequence[Callback], say: Callable[[str], None]) -> None:
        self.callbacks = callbacks
        self.say = say
        self._open: dict[str, tuple[Run, dict[int, int]]] = {}
        """By folder: the run, and the last step that each of its callbacks has had."""
        self._said: set[str] = set()

    def start(self, folder: str, sweep: str | None = None) -> None:
        if not self.callbacks or folder in self._open:
            return
        experiment, name = runs.read_experiment(folder) or {}, folder.rpartition("/")[2]
        group = Sweep((runs.read_experiment(sweep) or {})["id"], sweep.rpartition("/")[2], sweep) if sweep else None
        run = Run(experiment["id"], f"{group.name}/{name}" if group else name, folder, experiment["settings"], group)
        reached = dict.fromkeys(range(len(self.callbacks)), runs.read_summary(folder)["step"] or -1)
        self._open[folder] = run, reached
        for index in list(reached):
            if (held := self._call(folder, index, "start")) is not None:
                reached[index] = held
        self._catch_up(folder)

    def _catch_up(self, folder: str) -> None:
        """A kill can come between a line's being written and its being heard."""
        step = runs.read_summary(folder).get("step", 0)
        if min(self._open[folder][1].values(), default=step) < step:
            with suppress(FileNotFoundError):
                lines = map(json.loads, storage.read(f"{folder}/{runs.METRICS}").split(b"\n")[:-1])
                self.log(folder, [line for line in lines if line["step"] <= step])

    def log(self, folder: str, lines: Sequence[dict[str, Any]]) -> None:
        reached = self._open[folder][1] if folder in self._open else {}
        for line in lines:
            for index in [index for index, step in reached.items() if step < line["step"]]:
                reached[index] = line["step"]
                self._call(folder, index, "log", dict(line))

    def end(self, folder: str) -> None:
        if folder in self._open:
            with suppress(OSError):  # the storage may be what ended the run
                self._catch_up(folder)
                for index in list(self._open[folder][1]):
                    self._call(folder, index, "end", runs.read_summary(folder))
            del self._open[folder]

    def close(self) -> None:
        for folder in list(self._open):
            self.end(folder)

    def _call(self, folder: str, index: int, method: str, *arguments: Any) -> Any:
        (run, reached), callback = self._open[folder], self.callbacks[index]
        try:
            return getattr(callback, method)(run, *arguments)
        except Exception as error:
            del reached[index]
            name = f"{type(callback).__name__}.{method}"
            details = "" if name in self._said else f"\n{users_traceback(error)}"
            self._said.add(name)
            self.say(f"{name} failed, so {run.name} goes on without that callback{details}")
            return None
