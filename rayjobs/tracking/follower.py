"""Feeding one callback: each step once and in order, whatever was killed or repeated on the way."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from rayjobs import runs, storage, uploads
from rayjobs.errors import users_traceback

if TYPE_CHECKING:
    from rayjobs.callbacks import Callback, Run, Sweep

SEND_SECONDS = 5
"""A background callback gets lines this often, since a request costs far more than a line."""
QUIET_SECONDS, CLOSE_SECONDS = 5, 120


class Follower:
    """A callback that raises is reported and dropped for that run, since a tracker's outage must cost no training."""

    def __init__(self, callback: "Callback", say: Callable[[str], None]) -> None:
        self.callback = callback
        self.name = type(callback).__name__
        self.say = say
        self._job_folder = folder if uploads.is_uploaded(folder := os.getcwd()) else None
        self._runs: dict[str, Run] = {}
        self._reached: dict[str, int] = {}
        self._waiting: dict[str, list[dict[str, Any]]] = {}
        """These three by folder: the runs that are followed, the last step taken, and the lines not yet sent."""
        self._failed: set[str] = set()
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True) if callback.background else None
        if self._thread:
            self._thread.start()

    def is_owed(self, folder: str) -> bool:
        """Whether the callback heard of this run's start, but not of its end."""
        return storage.exists(self._mark(folder))

    def _mark(self, folder: str) -> str:
        return f"{folder}/.followed-by-{self.name}"

    def start(self, run: "Run", saved: int) -> None:
        """The run goes on from step `saved`, or from -1."""
        storage.write(self._mark(run.folder), b"")
        self._do(partial(self._start, run, saved))

    def log(self, run: "Run", lines: Sequence[dict[str, Any]]) -> None:
        copies = json.loads(json.dumps(lines), parse_constant=lambda _: None)  # as the file has them
        self._do(partial(self._take, run.folder, copies))

    def end(self, run: "Run", summary: dict[str, Any]) -> None:
        self._do(partial(self._end, run, summary))

    def end_sweep(self, sweep: "Sweep", summary: dict[str, Any]) -> None:
        self._do(partial(self._call, "end_sweep", sweep, summary))

    def close(self) -> None:
        if not self._thread:
            return
        self._work.put(None)
        self._closing.set()
        self._thread.join(QUIET_SECONDS)
        if self._thread.is_alive():
            self.say(f"waiting up to {CLOSE_SECONDS} s for {self.name}")
            self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self.say(f"{self.name} is still behind. The same command again sends it the rest.")

    def _do(self, work: Callable[[], None]) -> None:
        if self._thread:
            self._work.put(work)
        else:
            work()
            self._send()

    def _serve(self) -> None:
        while work := self._work.get():
            work()
            if self._work.empty():
                self._send()
                self._closing.wait(SEND_SECONDS)

    def _start(self, run: "Run", saved: int) -> None:
        self._runs[run.folder] = run
        with suppress(OSError):  # a paused trial's end, heard only now, has just removed it
            if not self.is_owed(run.folder):
                storage.write(self._mark(run.folder), b"")
        held = self._call("start", run)
        self._reached[run.folder] = max(saved, self._reached.get(run.folder, -1)) if held is None else held
        self._catch_up(run.folder, saved)

    def _catch_up(self, folder: str, step: int) -> None:
        """A kill can come between a line's being written and its being heard."""
        if folder in self._runs and self._reached[folder] < step:
            with suppress(OSError, ValueError):
                lines = map(json.loads, storage.read(f"{folder}/{runs.METRICS}").split(b"\n")[:-1])
                self._take(folder, [line for line in lines if line["step"] <= step])

    def _take(self, folder: str, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            if folder in self._runs and line["step"] > self._reached[folder]:
                self._reached[folder] = line["step"]
                self._waiting.setdefault(folder, []).append(line)

    def _send(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for folder, lines in waiting.items():
            self._call("log_many", self._runs[folder], lines)

    def _end(self, run: "Run", summary: dict[str, Any]) -> None:
        self._catch_up(run.folder, summary.get("step", -1))
        self._send()
        if run.folder in self._runs:
            self._call("end", run, summary)
        if self._runs.pop(run.folder, None) and summary["status"] != "stopped":
            with suppress(OSError):
                storage.remove(self._mark(run.folder))

    def _call(self, method: str, subject: "Run | Sweep", *arguments: Any) -> Any:
        try:
            return self._in_job_folder(partial(getattr(self.callback, method), subject, *arguments), method == "start")
        except Exception as error:
            self._runs.pop(subject.folder, None)
            # A tracker's own frames would tell its user nothing.
            ours = type(self.callback).__module__.startswith("rayjobs.")
            cause = f"{type(error).__name__}: {error}" if ours else users_traceback(error)
            details = "" if method in self._failed else f"\n{cause}"
            self._failed.add(method)
            self.say(
                f"{self.name} failed, so {subject.name} goes on without it; the same command catches it up{details}"
            )
            return None

    def _in_job_folder(self, call: Callable[[], Any], repeatable: bool) -> Any:
        """Ray replaces a job's folder when another node of this machine unpacks it, and trackers look for it."""
        if self._job_folder:
            with suppress(OSError):
                os.chdir(self._job_folder)
        try:
            return call()
        except FileNotFoundError:
            if not (self._job_folder and repeatable):
                raise
            return self._in_job_folder(call, False)
