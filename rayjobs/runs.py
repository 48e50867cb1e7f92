"""Run folders: their files, and checking that a resume is the same experiment."""

import os
import time
import uuid
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from rayjobs import storage
from rayjobs.config.loading import dump_config, flattened
from rayjobs.config.schema import Config
from rayjobs.errors import UserError
from rayjobs.redaction import without_secrets
from rayjobs.settings import is_uri

CONFIG, SUMMARY, EXPERIMENT, TRIAL = "config.yaml", "summary.json", "experiment.json", "trial.json"
METRICS = "metrics.jsonl"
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
