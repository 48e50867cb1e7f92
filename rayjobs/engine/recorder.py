"""Rank 0's writing of the run folder. Slow writes happen in a thread, in order, off the step's path."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

from rayjobs import checkpoints, runs
from rayjobs.checkpoints import Checkpoint, Damaged
from rayjobs.engine.history import History, finite
from rayjobs.errors import RunFailed
from rayjobs.job import CannotWrite
from rayjobs.locks import Lock
from rayjobs.settings import is_uri

OLD_WRITER_SECONDS = 90
OUTAGE_SECONDS = 300


class Recorder:
    def __init__(self, out: str, keep: int) -> None:
        """Take the folder, and find the newest checkpoint that is whole."""
        self.out = out
        self.keep = keep
        self.notices: list[str] = []
        self.lock: Lock | None = None
        self.hold()
        try:
            self.latest = self._newest_whole()
            self.history = History(out, self.latest.contents["history"] if self.latest else {})
        except BaseException:
            self.release()
            raise
        self.good_step: int | None = self.latest.contents["progress"]["step"] if self.latest else None
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def hold(self) -> None:
        # A killed driver's workers live on for a moment.
        self.lock = self.lock or Lock(f"{self.out}/.writer", wait=OLD_WRITER_SECONDS)

    def release(self) -> None:
        if self.lock:
            self.lock.close()
        self.lock = None

    def _newest_whole(self) -> Checkpoint | None:
        """The newest whose best weights are whole too, since it resumes exactly. Failing that, the newest alone."""
        steps, orphan = checkpoints.published(self.out), None
        faults: dict[str, None] = {}
        for step in reversed(steps):
            try:
                checkpoint = Checkpoint.open(f"{self.out}/{checkpoints.name_of(step)}")
                for name in checkpoint.contents["files"]:
                    checkpoint.read(name)
                orphan = orphan or checkpoint
                for best in checkpoint.contents["progress"]["bests"].values():
                    if best["step"] != step:
                        Checkpoint.open(f"{self.out}/{best['checkpoint']}").weights()
                self.notices += [f"{fault}; going back to step {step:,}" for fault in faults]
                break
            except Damaged as damage:
                faults[str(damage)] = None
        else:
            if not orphan and not steps and not runs.read_summary(self.out).get("checkpoint"):
                return None
            if not orphan:
                named = "".join(f"{fault}. " for fault in list(faults)[:3])
                raise RunFailed(
                    f"{self.out} has no usable checkpoint left. {named}Restore one, or start again in another --out."
                )
            checkpoint = orphan
            checkpoint.contents["progress"] |= {"bests": {}, "stale": 0}
            self.notices += [f"{fault}; the best so far is forgotten" for fault in faults]
        for later in checkpoints.folders(self.out):
            if later > checkpoint.contents["progress"]["step"]:
                checkpoints.withdraw(f"{self.out}/{checkpoints.name_of(later)}")
        return checkpoint

    def save(self, step: int, files: dict[str, bytes], contents: dict[str, Any], summary: dict[str, Any]) -> None:
        sizes = self.history.sizes()

        def publish() -> None:
            self.history.persist(sizes)
            checkpoints.publish(f"{self.out}/{checkpoints.name_of(step)}", files, contents | {"history": sizes})
            self.good_step = step
            self._write_summary(summary)
            self._retire()

        self._later(publish)

    def summarise(self, summary: dict[str, Any]) -> None:
        sizes = self.history.sizes()

        def write() -> None:
            self.history.persist(sizes)
            self._write_summary(summary)

        self._later(write)

    def _write_summary(self, summary: dict[str, Any]) -> None:
        latest = None if self.good_step is None else checkpoints.name_of(self.good_step)
        runs.update_summary(self.out, finite(summary) | {"checkpoint": latest})

    def _retire(self) -> None:
        """Keep the latest few, and every best that one of them would resume with."""
        kept = set(checkpoints.published(self.out)[-self.keep :])
        for step in list(kept):
            try:
                bests = Checkpoint.open(f"{self.out}/{checkpoints.name_of(step)}").contents["progress"]["bests"]
            except Damaged:
                continue
            kept.update(best["step"] for best in bests.values())
        for step in set(checkpoints.folders(self.out)) - kept:
            checkpoints.withdraw(f"{self.out}/{checkpoints.name_of(step)}")

    def _later(self, write: Callable[[], None]) -> None:
        def verified() -> None:
            deadline = time.monotonic() + (OUTAGE_SECONDS if is_uri(self.out) else 0)
            for attempt in count():
                try:
                    assert self.lock
                    self.lock.verify()
                    return write()
                except OSError as error:
                    if time.monotonic() >= deadline:
                        raise
                    if not attempt:
                        self.notices.append(f"cannot write to {self.out}, and will try for {OUTAGE_SECONDS} s: {error}")
                    time.sleep(2)

        self.wait()
        self._pending = self._thread.submit(verified)

    @property
    def idle(self) -> bool:
        return self._pending is None or self._pending.done()

    def wait(self) -> None:
        """Finish what is being written, and raise if that failed."""
        pending, self._pending = self._pending, None
        try:
            if pending:
                pending.result()
        except OSError as error:
            raise self.cannot_write(error) from None

    def cannot_write(self, error: OSError) -> CannotWrite:
        good = (
            "There is no checkpoint yet"
            if self.good_step is None
            else f"The last good checkpoint is at step {self.good_step}"
        )
        return CannotWrite(
            f"cannot write {error.filename or self.out}: {error.strerror or error}. {good}; the same command resumes."
        )

    def close(self) -> None:
        self._thread.shutdown()
        self.history.close()
        self.release()
