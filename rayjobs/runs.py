"""Run folders: setting one up, checking that a resume is the same experiment, and finding weights in one."""

import os
import time
import uuid
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rayjobs import checkpoints, storage, workloads
from rayjobs.config.document import Document
from rayjobs.config.loading import Overrides, dump_config, flattened, validate
from rayjobs.config.schema import Config
from rayjobs.errors import UserError
from rayjobs.redaction import MARK, without_secrets
from rayjobs.settings import is_uri

CONFIG, SUMMARY, EXPERIMENT, TRIAL = "config.yaml", "summary.json", "experiment.json", "trial.json"
METRICS = "metrics.jsonl"
_NOT_SEARCHED = ("search", "resources", "cache", "tracking")
_FREE = (
    *("resources.", "search.", "tracking.", "root.", "cache.", "task.type."),
    *(f"train.{key}." for key in ("steps", "epochs", "log_every", "save_every", "keep", "trace")),
)


def read_summary(folder: str) -> dict[str, Any]:
    try:
        return storage.read_json(f"{folder}/{SUMMARY}")
    except (FileNotFoundError, ValueError):
        return {}
    except NotADirectoryError:
        raise UserError(f"{folder} is not a folder. Name the one that was given as --out.") from None


def update_summary(folder: str, changes: dict[str, Any]) -> dict[str, Any]:
    if changes.get("error"):
        changes = changes | {"error": without_secrets(changes["error"])}
    summary = read_summary(folder) | changes | {"updated": round(time.time(), 3)}
    storage.write_json(f"{folder}/{SUMMARY}", summary)
    return summary


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _storable(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_storable(each) for each in value]
    return without_secrets(value) if isinstance(value, str) else value


def settings_of(config: Config) -> dict[str, Any]:
    """The settings that make the experiment, by dotted key. Paths are not among them: data counts by its records."""
    values = config.model_dump(mode="json", context={"hide_paths": True})
    for source in values["sources"].values():
        for split in ("train", "valid", "test"):
            del source[split]
    settings = {key: _storable(value) for key, value in flattened(values).items() if not f"{key}.".startswith(_FREE)}
    parent = config.init_from.run and os.path.basename(config.init_from.run)
    return settings | {
        "task.type": config.task.type.rpartition(":")[2],
        "sources": list(config.sources),
        "init_from.run": parent,
    }


def read_experiment(folder: str) -> dict[str, Any] | None:
    """What a folder was started with, or None for a folder that is free to use."""
    try:
        return storage.read_json(f"{folder}/{EXPERIMENT}")
    except FileNotFoundError:
        names = storage.listing(folder)
        if TRIAL not in names and any(name != "logs" and not name.startswith(".") for name in names):
            raise UserError(
                f"{folder} holds files that are not a rayjobs run's. Choose a new or empty --out."
            ) from None
        return None
    except ValueError:
        raise UserError(f"{folder}/{EXPERIMENT} is damaged. Restore it, or start again in another --out.") from None


def write_experiment(folder: str, experiment: dict[str, Any]) -> None:
    """It gets an id the first time, which it keeps."""
    named = {"id": (read_experiment(folder) or {}).get("id") or uuid.uuid4().hex}
    storage.write_json(f"{folder}/{EXPERIMENT}", experiment | named)


def read_state(folder: str) -> dict[str, Any]:
    """The task's fitted state."""
    if not storage.exists(f"{folder}/{EXPERIMENT}") or "state" not in (experiment := read_experiment(folder) or {}):
        raise UserError(f"{folder} has no {EXPERIMENT}, which its weights need.")
    return experiment["state"]


def _later_defaults(section: Any, before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The defaults of the settings that did not exist yet when `before` was stored."""
    fields = type(section).model_fields if isinstance(section, BaseModel) else {}
    found: dict[str, Any] = {}
    for name, value in dict(section).items():
        key = f"{prefix}{name}"
        stored, current = (any(f"{each}.".startswith(f"{key}.") for each in keys) for keys in (before, now))
        if isinstance(value, BaseModel | dict) and any(each.startswith(f"{key}.") for each in before):
            found |= _later_defaults(value, before, now, f"{key}.")
        elif current and not stored and name in fields and not fields[name].is_required():
            default = fields[name].get_default(call_default_factory=True, validated_data=dict(section))
            found |= flattened(to_jsonable_python(default), f"{key}.")
    return found


def refuse_changes(
    folder: str,
    before: dict[str, Any],
    now: dict[str, Any],
    free: tuple[str, ...] = (),
    remedy: str = "Undo the change to resume it, or choose another --out.",
    *,
    config: Config | None = None,
) -> None:
    """Given the `config` that `now` comes from, a setting that `before` lacks counts as its default."""
    before = before | (_later_defaults(config, before, now) if config else {})
    keys = [key for key in before | now if not key.startswith(free) and before.get(key) != now.get(key)]
    changes = [f"  {key}: {before.get(key, 'unset')} -> {now.get(key, 'unset')}" for key in keys]
    if changes:
        raise UserError("\n".join([f"{folder} was started as a different experiment:", *changes[:12], remedy]))


def write_config(folder: str, config: Config, name: str = CONFIG) -> None:
    text = dump_config(config, folder if is_uri(folder) else os.path.realpath(folder))
    storage.write(f"{folder}/{name}", without_secrets(text).encode())


def mark_as_mine(folder: str) -> None:
    """Note that this user, here, named the task in the folder's config. The note holds for no copy and no other
    config, since it records that file's inode and change time, which cannot be set."""
    if not is_uri(folder):
        storage.write(f"{folder}/.gitignore", b"*\n")  # keeps the folder out of git, and of `ray job submit` uploads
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
        if (names_code and value not in workloads.built_in()) or key.partition(".")[0] in _NOT_SEARCHED:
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
