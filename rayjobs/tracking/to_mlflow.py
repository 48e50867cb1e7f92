"""MLflow. It chooses its own run ids, so ours is a tag that a restart looks up."""

import os
import re
import time
from functools import cached_property
from typing import Any

from rayjobs.callbacks import Callback, Run, Sweep
from rayjobs.tracking import lasting_path, numbers_of, outcome_of, set_defaults

BATCH_METRICS = 1000
"""The most that MLflow takes in one request."""
STATUSES = {"finished": "FINISHED", "pruned": "KILLED", "stopped": "KILLED", "diverged": "FAILED", "failed": "FAILED"}


def _key(name: str) -> str:
    return re.sub(r"[^/\w.\- :]", "_", name)


def _lasting(uri: str) -> str:
    scheme, path = re.fullmatch(r"(sqlite:///|file://|file:|)(.*)", uri, re.DOTALL).groups()  # type: ignore[union-attr]
    return uri if not scheme and (":" in path or path == "databricks") else scheme + lasting_path(path)


class MLflow(Callback):
    background = True

    def __init__(self, experiment: str) -> None:
        set_defaults(
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_DISABLE_AGENT_HINT="true",
            MLFLOW_LOGGING_LEVEL="ERROR",
            MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true",  # the URL may hold a password
            MLFLOW_HTTP_REQUEST_BACKOFF_JITTER="0",  # it would draw from the generator that a task uses
        )
        import mlflow

        self.mlflow = mlflow
        self.experiment = experiment
        self.uri = _lasting(mlflow.get_tracking_uri())
        self._ids: dict[str, str] = {}

    @cached_property
    def client(self) -> Any:
        return self.mlflow.MlflowClient(self.uri, self.uri)

    @cached_property
    def _experiment_id(self) -> str:
        if not self.client.get_experiment_by_name(self.experiment):
            in_file = self.uri.startswith("sqlite:///")
            artifacts = f"{os.path.dirname(self.uri.removeprefix('sqlite:///'))}/mlruns" if in_file else None
            try:
                return self.client.create_experiment(self.experiment, artifacts)
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another job was quicker
                    raise
        return self.client.get_experiment_by_name(self.experiment).experiment_id

    def _open(self, subject: Run | Sweep, parent: Sweep | None = None) -> str:
        if subject.id not in self._ids:
            tags = {"rayjobs.id": subject.id, "rayjobs.folder": subject.folder}
            tags |= {"mlflow.parentRunId": self._open(parent)} if parent else {}
            found = self.client.search_runs([self._experiment_id], f"tags.`rayjobs.id` = '{subject.id}'")
            run = found[0] if found else self.client.create_run(self._experiment_id, tags=tags, run_name=subject.name)
            self.client.update_run(run.info.run_id, "RUNNING")
            self._ids[subject.id] = run.info.run_id
        return self._ids[subject.id]

    def start(self, run: Run) -> int:
        run_id, entities = self._open(run, run.sweep), self.mlflow.entities
        self.client.log_batch(
            run_id,
            params=[entities.Param(_key(key), str(value)) for key, value in run.settings.items() if value is not None],
            tags=[entities.RunTag("rayjobs.status", "running")],
            synchronous=True,
        )
        return max((each.step for each in self.client.get_metric_history(run_id, "seconds")), default=-1)

    def log_many(self, run: Run, lines: list[dict[str, Any]]) -> None:
        """In requests of whole lines, so that a kill never leaves half a step."""
        now, count = int(time.time() * 1000), max(BATCH_METRICS // max(map(len, lines)), 1)
        for first in range(0, len(lines), count):
            metrics = [
                self.mlflow.entities.Metric(_key(key), float(value), now, line["step"])
                for line in lines[first : first + count]
                for key, value in numbers_of(line).items()
            ]
            self.client.log_batch(self._ids[run.id], metrics, synchronous=True)

    def end(self, run: Run | Sweep, summary: dict[str, Any]) -> None:
        run_id = self._open(run)
        tags = [self.mlflow.entities.RunTag(f"rayjobs.{key}", str(value)) for key, value in outcome_of(summary).items()]
        self.client.log_batch(run_id, tags=tags, synchronous=True)
        self.client.set_terminated(run_id, STATUSES[summary["status"]])
        del self._ids[run.id]

    def end_sweep(self, sweep: Sweep, summary: dict[str, Any]) -> None:
        self.end(sweep, summary)
