"""Finding the weights and config that a path means, in a folder that may be someone else's."""

import os
from dataclasses import dataclass
from typing import Any

from rayjobs import checkpoints, storage, workloads
from rayjobs.config.document import Document
from rayjobs.config.loading import Overrides, flattened, validate
from rayjobs.config.schema import Config
from rayjobs.config.search import NOT_SEARCHED
from rayjobs.errors import UserError
from rayjobs.redaction import MARK
from rayjobs.runs import CONFIG, EXPERIMENT, SUMMARY, read_summary
from rayjobs.settings import is_uri


def mark_as_mine(folder: str) -> None:
    """Note that this user, here, named the task in the folder's config. The note holds for no copy and no other
    config, since it records that file's inode and change time, which cannot be set."""
    if not is_uri(folder):
        storage.keep_out_of_git(folder)
        if stamp := _stamp(folder):
            storage.write(f"{folder}/.origin", stamp)


def _stamp(folder: str) -> bytes | None:
    try:
        found = os.lstat(f"{folder}/{CONFIG}")
    except FileNotFoundError:
        return None
    return f"{found.st_ino} {found.st_ctime_ns}".encode() if found.st_uid == os.getuid() else None


def _is_mine(folder: str) -> bool:
    try:
        return not is_uri(folder) and storage.read(f"{folder}/.origin") == _stamp(folder)
    except OSError:
        return False


@dataclass(frozen=True)
class Located:
    """Where a trained model's parts are."""

    run: str
    """The folder with `config.yaml` and `experiment.json`."""
    checkpoint: str

    def config(self, overrides: Overrides = ()) -> Config:
        file = f"{self.run}/{CONFIG}"
        if not storage.exists(file):
            raise UserError(f"{self.run} has no {CONFIG}, which its weights need. Copy the run's whole folder.")
        document = Document.read(file, storage.read(file))
        section = document.values.get("task")
        task = str(section.get("type") if isinstance(section, dict) else section)
        named = any(each.partition("=")[0] == "task.type" for each in overrides)
        if ":" in task and not named and not _is_mine(self.run):
            remedy = f"If you trust that code, name it: task.type=FILE.py:{task.rpartition(':')[2]}"
            raise UserError(f"{file} is not as you wrote it here, and opening it would run its task, {task}. {remedy}")
        config = validate(document, self.run, overrides)
        for key, value in flattened(config.model_dump(mode="json", include={"task", "sources"})).items():
            if MARK in str(value):
                raise UserError(f"{file}: {key} held a secret, which was not stored. Give it again: {key}=VALUE")
        return config


def checked_id(sweep: str, trial: Any) -> str:
    """A trial's id becomes a path, and the sweep may be someone else's."""
    if not isinstance(trial, str) or not trial.isdecimal():
        raise UserError(f"{sweep}/{SUMMARY} is damaged: {trial!r} is not a trial's id.")
    return trial


def run_folder(path: str | os.PathLike[str]) -> str:
    """The run that a path means: itself, or a sweep's best trial."""
    folder = storage.absolute(path)
    folder = folder if is_uri(folder) else os.path.realpath(folder)
    summary = read_summary(folder)
    if "trials" in summary:
        if not summary.get("best"):
            raise UserError(f"no trial of the sweep in {folder} has finished yet.")
        return f"{folder}/trials/{checked_id(folder, summary['best']['id'])}"
    return folder


def winning_values(sweep: str | os.PathLike[str]) -> dict[str, Any]:
    """The searched values of a sweep's best trial, by dotted key."""
    best = read_summary(storage.absolute(sweep)).get("best") or {}
    if "params" not in best:
        raise UserError(f"{sweep} is not a sweep with a finished trial.")
    if best["parent"]:
        raise UserError(
            f"the winner in {sweep} changed its values as it ran, so they fit only its own length. Train its best.yaml."
        )
    for key, value in best["params"].items():
        # A summary is only data. It chooses neither code to run nor where results go.
        names_code = f"{key}.".startswith("task.type.") or key == "task"
        if (names_code and value not in workloads.built_in()) or key.partition(".")[0] in NOT_SEARCHED:
            raise UserError(f"the winner in {sweep} sets {key}={value}. If you trust that, train its best.yaml.")
    return best["params"]


def locate(path: str | os.PathLike[str], checkpoint: str | int = "best") -> Located:
    """The weights that a run, sweep, checkpoint or export stands for: the `best`, the `last`, or a step's."""
    folder = run_folder(path)
    if storage.exists(f"{folder}/{checkpoints.MANIFEST}"):
        if checkpoint not in ("best", "last"):
            step = checkpoints.Checkpoint.open(folder).contents["progress"]["step"]
            if str(step) != str(checkpoint):
                raise UserError(f"{folder} holds only the weights of step {step}. For '{checkpoint}', name its run.")
        parent = os.path.dirname(folder)
        in_a_run = parent.endswith("/checkpoints") and not storage.exists(f"{folder}/{CONFIG}")
        return Located(os.path.dirname(parent) if in_a_run else folder, folder)
    if not storage.exists(f"{folder}/{EXPERIMENT}"):
        raise UserError(f"{folder} is not a run, a sweep, a checkpoint or an export.")
    steps = checkpoints.published(folder)
    if not steps:
        raise UserError(f"{folder} has no checkpoint; its status is {read_summary(folder).get('status', 'unknown')}.")
    if checkpoint in ("best", "last"):
        step = steps[-1]
        if checkpoint == "best":
            progress = checkpoints.Checkpoint.open(f"{folder}/{checkpoints.name_of(step)}").contents["progress"]
            step = progress["bests"].get(progress["phase"], {"step": step})["step"]
    elif not str(checkpoint).isdecimal() or (step := int(checkpoint)) not in steps:
        raise UserError(
            f"{folder} has no checkpoint '{checkpoint}'. Choose best, last or one of {', '.join(map(str, steps))}."
        )
    return Located(folder, f"{folder}/{checkpoints.name_of(step)}")
