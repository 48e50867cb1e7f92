"""The engine's worker as it runs in a Ray process, whether a gang's or a slot's."""

import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout

import pyarrow as pa
import ray

from rayjobs.data.store import BlockRef
from rayjobs.engine.group import Failure, Group, PeerFailed, WorkerLost
from rayjobs.engine.worker import Worker
from rayjobs.errors import RunFailed, UserError, users_traceback
from rayjobs.hosts.omens import Omens
from rayjobs.job import Instruction, Job, Report, blame_for

MAX_PRINTED = 20_000


def _fetch(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
    from rayjobs.hosts.datasets import fetch_on_ray  # Ray Data is slow to import, and small sources never need it

    return fetch_on_ray(refs)


class RemoteWorker(Worker):
    """An error on any worker becomes a report on all, so that a gang outlives a failed trial and Ray retries no bug."""

    def __init__(self, group: Group) -> None:
        super().__init__(group, _fetch)
        self._job: tuple[bytes, Job] | None = None
        self._omens = None
        if ray.is_initialized():
            node = ray.get_runtime_context().get_node_id()
            self.node = f"{self.node} ({node[-8:]})"
            nodes = group.share(node)
            self._omens = Omens(nodes) if group.rank == 0 else None

    def run(self, job: bytes, instruction: Instruction) -> Report:
        with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()) as warned:
            report = self._guarded(job, instruction)
        report.printed, report.warned = printed.getvalue()[-MAX_PRINTED:], warned.getvalue()[-MAX_PRINTED:]
        return report

    def _guarded(self, job: bytes, instruction: Instruction) -> Report:
        try:
            if not self._job or self._job[0] != job:
                self._job = job, pickle.loads(job)
            if self._omens and self.engine and (omen := self._omens(self._job[1])):
                self.engine.save_soon = True
                self.engine.report.notices.append(f"{omen}, so a checkpoint is being saved")
            return self.carry_out(self._job[1], instruction)
        except WorkerLost:
            self.close()
            raise
        except PeerFailed as error:
            failure = error.failure
        except (Exception, SystemExit) as error:
            plain = isinstance(error, UserError | RunFailed)
            failure = Failure(str(error) if plain else users_traceback(error), blame_for(error))
            self.group.share(failure)
        self.close()
        return Report("failed", error=failure.message, blame=failure.blame)
