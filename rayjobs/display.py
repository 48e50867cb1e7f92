"""Progress on standard error: a live bar on a terminal, and a few plain lines in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from rayjobs.log import Log
from rayjobs.redaction import printable
from rayjobs.settings import is_uri

if TYPE_CHECKING:
    from rayjobs.job import Report

LINES_PER_RUN = 20
SILENT_SECONDS = 180


def number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    return "-" if value is None else str(value)


def duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02d}m"
        if minutes >= 60
        else f"{minutes}m{whole:02d}s"
        if minutes
        else f"{whole}s"
    )


def short(path: str) -> str:
    """A path as the user would type it."""
    with suppress(FileNotFoundError):  # Ray replaces a job's folder when another node of this machine unpacks it
        return path if is_uri(path) or (relative := os.path.relpath(path)).startswith("..") else relative
    return path


def table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[number(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


class Display:
    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self.bar = (
            Progress(*columns, console=self.console, transient=True, refresh_per_second=4, redirect_stdout=False)
            if sys.stderr.isatty()
            else None
        )
        self._task: TaskID | None = None
        self._log: Log | None = None
        self._started = self._said_at = time.monotonic()
        self._said_done = 0.0
        self._latest = "starting"
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        if not self.bar:
            threading.Thread(target=self._break_silence, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self._log:
            self._log.close()
        if self.bar and self._task is not None:
            self.bar.stop()

    def _break_silence(self) -> None:
        """In a thread, since one evaluation or one large file can take very long."""
        while not self._ended.wait(SILENT_SECONDS / 10):
            if time.monotonic() - self._said_at > SILENT_SECONDS:
                self.say(f"still working, {duration(time.monotonic() - self._started)} in: {self._latest}")

    def log_to(self, folder: str) -> None:
        """From now on also keep every line, shown or not, in the folder's log."""
        self._log = Log(folder)

    def record(self, text: str) -> None:
        if self._log:
            self._log.write(printable(text))

    def say(self, text: str) -> None:
        self.record(text)
        text = printable(text)
        self._said_at = time.monotonic()
        if self.bar:
            self.console.print(text)
        else:
            print(text, file=sys.stderr, flush=True)

    def relay(self, report: "Report", prefix: str = "") -> None:
        """Show what a worker has to say. Warnings only go to the log."""
        for line in [*report.notices, *report.printed.splitlines()]:
            self.say(prefix + line)
        if report.warned:
            self.record(prefix + report.warned.rstrip())

    def progress(self, done: int, total: int, text: str, *, notable: bool = False) -> None:
        """Move the bar. `text` also gets a line of its own if it is `notable`, but only so often that a log
        stays short."""
        if self.bar:
            text = printable(text)
            if self._task is None:
                self.bar.start()
                self._task = self.bar.add_task(text, total=total, completed=done)
            self.bar.update(self._task, completed=done, total=total, description=text)
        self._latest = text
        if notable and (done == total or done - self._said_done >= total / LINES_PER_RUN):
            self._said_done = done
            self.say(text)
        elif notable:
            self.record(text)
