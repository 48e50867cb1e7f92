"""Every command on every starter project, as it comes and enlarged, as whole processes; and the time to
`train`'s first step."""

import json
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.enlarging import enlarge
from benchmarks.harness import Row, starter
from benchmarks.processes import run, watch
from rayjobs import workloads


def _until_written(file: Path, *command: object) -> float:
    samples = watch(lambda _: file.exists() and file.stat().st_size, *command)
    return next(seconds for seconds, written in samples if written)


def _first_step() -> tuple[float, float]:
    """Ours has prepared its data, built its model and logged a step. The stock trainer has entered its function."""
    with starter("lm") as project:
        out, settings = project / "run", ("train.steps=2", "train.log_every=1")
        ours = _until_written(
            out / "metrics.jsonl", "rayjobs", "train", project / "train.yaml", *settings, "--out", out
        )
        (project / "plain.json").write_text(json.dumps({"root": str(project)}))
        return ours, _until_written(project / "begun", "benchmarks.plain_sweeps", "empty", project / "plain.json")


def _each_command(name: str, project: Path) -> Iterator[Row]:
    config, out = project / "train.yaml", project / "run"
    for command in (
        ("check", config),
        ("prepare", config),
        ("train", config, "--out", out),
        ("tune", project / "sweep.yaml", "search.trials=4", "--out", project / "sweep"),
        ("eval", out),
        ("predict", out, next(project.glob("predict.*"))),
        ("export", out, project / "export"),
        ("status", out),
        ("report", out),
    ):
        yield Row(f"{name}: {command[0]}", "s", run("rayjobs", *command)[0])


def rows() -> Iterator[Row]:
    yield Row("--help", "s", statistics.median(run("rayjobs", "--help")[0] for _ in range(5)))
    ours, theirs = map(statistics.median, zip(*(_first_step() for _ in range(3)), strict=True))
    yield Row("the first step of train", "s", ours, theirs, "an empty stock TorchTrainer")
    for workload in workloads.built_in():
        with tempfile.TemporaryDirectory() as name:
            yield Row(f"{workload}: init", "s", run("rayjobs", "init", workload, project := Path(name, "project"))[0])
            yield from _each_command(workload, project)
        with starter(workload) as project:
            enlarge(project)
            yield from _each_command(f"{workload}, large", project)
