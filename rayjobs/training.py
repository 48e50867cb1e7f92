"""`train`: one run, from its config to its end, on Ray Train or in the calling process."""

import os
import shlex
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayjobs import forking, locating, runs, storage, uploads
from rayjobs.callbacks import Callback, Callbacks
from rayjobs.config.loading import ConfigLike, Overrides, load_config, with_values
from rayjobs.config.schema import Config
from rayjobs.display import Display, duration, number, short
from rayjobs.errors import RunFailed, Stopped, UserError
from rayjobs.hosts.cluster import Cluster
from rayjobs.job import Host, Instruction, Job, Report
from rayjobs.locks import Lock
from rayjobs.report.page import write_report
from rayjobs.signals import StopRequest, stop_request
from rayjobs.tracking import trackers

if TYPE_CHECKING:
    from rayjobs.starting import Prepared

STRETCH_SECONDS = 0.5
"""Short enough to save a checkpoint within the three seconds that `ray job stop` allows."""


def output_folder(config: ConfigLike, out: str | os.PathLike[str] | None) -> str:
    if out is None:
        out = f"runs/{Path(config).stem if isinstance(config, str | os.PathLike) else 'run'}"
    folder = uploads.lasting(storage.absolute(out))
    if storage.info(folder).is_file:
        raise UserError(f"{folder} is a file. --out names a folder.")
    return folder


@contextmanager
def owning(out: str, display: Display) -> Iterator[None]:
    """Hold a run's or a sweep's folder, and leave the truth in its summary however the work ends."""
    runs.read_experiment(out)
    try:
        lock = Lock(f"{out}/.lock")
        display.log_to(out)
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror or error}. Choose another --out.") from None
    with closing(lock):
        before = runs.read_summary(out)
        try:
            yield
        except BaseException as error:
            display.record("".join(traceback.format_exception(error)))
            stopped = isinstance(error, Stopped | KeyboardInterrupt)
            with suppress(OSError):  # the storage may be what failed
                if (now := runs.read_summary(out)).get("status") == "running" and now != before:
                    runs.update_summary(
                        out, {"status": "stopped"} if stopped else {"status": "failed", "error": str(error)}
                    )
            raise
        finally:
            with suppress(OSError, UserError):  # `rayjobs report` can try again
                if runs.read_summary(out) != before:
                    write_report(out)


def resume_hint(command: str, config: ConfigLike, overrides: Overrides, out: str, *flags: str) -> str:
    if not isinstance(config, str | os.PathLike) or isinstance(overrides, Mapping):
        return "The same call resumes it."
    return "To resume: " + shlex.join(["rayjobs", command, os.fspath(config), *overrides, "--out", short(out), *flags])


def describe_data(prepared: "Prepared", display: Display) -> None:
    _, train, valid = prepared
    for name, store in train.items():
        parts = [f"{store.records:,} records", *([f"{valid[name].records:,} to validate on"] if name in valid else [])]
        for split, each in (("", store), (" in validation", valid.get(name))):
            parts += [
                f"{note['count']:,} {note['kind']}{split} ({note['reason']})" for note in (each.notes if each else ())
            ]
        display.say(f"source {name}: {', '.join(parts)}")


def prepare(config: ConfigLike, overrides: Overrides = (), *, out: str | None = None, in_process: bool = False) -> None:
    """Fill the cache that `train` and `tune` would use with the same `out`."""
    loaded = load_config(config, overrides)
    with stop_request() as stop, Display() as display, closing(Cluster(display, stop, loaded.resources)) as cluster:
        from rayjobs import starting

        cache = starting.cache_folder(
            loaded, None if loaded.cache or in_process or cluster.embedded else output_folder(config, out)
        )
        describe_data(
            starting.prepare(starting.checked_preparation(loaded, cache), map if in_process else cluster.map), display
        )
        display.say(f"prepared in {short(cache)}")


def train(
    config: ConfigLike,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    in_process: bool = False,
    fork: str | os.PathLike[str] | None = None,
    best_of: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Train, or resume what is in `out`, and return the run's summary.

    `fork` is a run or a checkpoint to go on from. `best_of` is a sweep whose winning values replace the config's.

    Raises `UserError` for a bad config or input, and `RunFailed` for a run that fails or diverges.
    """
    loaded, out = load_config(config, overrides), output_folder(config, out)
    if best_of:
        loaded = load_config(with_values(loaded, locating.winning_values(best_of), os.fspath(best_of)), overrides)
    flags = [
        part for flag, path in (("--fork", fork), ("--best-of", best_of)) if path for part in (flag, os.fspath(path))
    ]
    hint = resume_hint("train", config, overrides, out, *flags, *["--in-process"] * in_process)
    with stop_request() as stop, Display() as display, ExitStack() as stack:
        from rayjobs import starting

        cluster = Cluster(display, stop, loaded.resources)
        loaded = loaded.model_copy(
            update={
                "search": None,
                "cache": starting.cache_folder(loaded, None if in_process or cluster.embedded else out),
            }
        )
        preparation = starting.checked_preparation(loaded, str(loaded.cache))
        following = stack.enter_context(closing(Callbacks([*callbacks, *trackers(loaded.tracking)], display.say)))
        stack.enter_context(owning(out, display))
        stack.enter_context(closing(cluster))
        if fork:
            loaded = forking.fork_into(out, os.fspath(fork), loaded)
        state = starting.resumable_state(loaded, out)
        if not in_process:
            cluster.check(loaded)
        prepared = starting.prepare(preparation, map if in_process else cluster.map, state)
        describe_data(prepared, display)
        if not in_process:
            loaded.resources = cluster.resolve(loaded, alone=True)
        job, notices = starting.open_run(loaded, out, prepared, resuming=state is not None)
        for notice in notices:
            display.say(notice)
        following.start(out)
        host = stack.enter_context(_this_process(loaded, stop) if in_process else cluster.gang(loaded.resources))
        with stop.deferred():
            report = _drive(job, host, stop, display, following)
        return _conclude(job, report, stop, display, hint)


@contextmanager
def _this_process(config: Config, stop: StopRequest) -> Iterator[Host]:
    import torch

    from rayjobs.engine.device import local_device
    from rayjobs.engine.group import Group
    from rayjobs.engine.worker import Worker

    threads = torch.get_num_threads()
    with closing(Worker(Group(local_device(config.resources.gpus)))) as worker:
        try:
            yield lambda job, instruction: worker.carry_out(job, instruction, stop)
        finally:
            torch.set_num_threads(threads)


def _drive(job: Job, host: Host, stop: StopRequest, display: Display, callbacks: Callbacks) -> Report:
    step = runs.read_summary(job.out)["step"]
    display.say(f"{'resuming' if step else 'training'} in {short(job.out)}: {job.steps:,} steps")
    report, text = Report("running"), "starting"
    while report.status == "running" and not stop():
        report = host(job, Instruction(job.steps, STRETCH_SECONDS))
        display.relay(report)
        callbacks.log(job.out, report.lines)
        for line in report.lines:
            text = _line_text(line, job.steps)
            display.progress(
                line["step"], job.steps, text, notable=any(key.startswith("valid/") for key in line) or not job.valid
            )
        display.progress(report.step, job.steps, text)
    if report.status == "running" and report.step:
        report = host(job, Instruction(0))
    return report


def _line_text(line: dict[str, Any], steps: int) -> str:
    shown = {key: value for key, value in line.items() if key in ("phase", "loss", "lr")}
    valid = {
        key: value
        for key, value in line.items()
        if key.count("/") == 1 and key.startswith("valid/") and isinstance(value, float)
    }
    values = "  ".join(f"{key} {number(value)}" for key, value in (shown | dict(list(valid.items())[:4])).items())
    return f"step {line['step']:,}/{steps:,}  {values}  {duration(line['seconds'])}"


def _conclude(job: Job, report: Report, stop: StopRequest, display: Display, hint: str) -> dict[str, Any]:
    if report.status == "failed":
        raise (UserError if report.blame == "input" else RunFailed)(report.error)
    if report.status == "running":
        runs.update_summary(job.out, {"status": "stopped"})  # now, since a SIGKILL may follow while Ray shuts down
        raise Stopped(
            stop.signal or 0, f"stopped at step {report.step:,}{', and saved' if report.step else ''}. {hint}"
        )
    best = report.best
    kept = f"{short(job.out)}/{best['checkpoint']}" if best else "none"
    if report.status == "diverged":
        raise RunFailed(
            f"diverged by step {report.step:,}: the loss, weights or score are not finite. "
            f"Lower optimizer.lr or set optimizer.clip. Best checkpoint: {kept}"
        )
    score = (
        f"best {best['metric']} {number(best['value'])} at step {best['step']:,}"
        if best and best["value"] is not None
        else "weights"
    )
    early = ", out of patience" if report.step < job.steps else ""
    display.say(f"finished at step {report.step:,}{early}; {score}: {kept}")
    return runs.read_summary(job.out)
