"""Experiment trackers, as callbacks."""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rayjobs import uploads, workloads
from rayjobs.errors import UserError
from rayjobs.settings import is_uri

if TYPE_CHECKING:
    from rayjobs.callbacks import Callback
    from rayjobs.config.tracking import Tracking


def trackers(settings: "Tracking") -> list["Callback"]:
    """The callbacks that a config asks for. Only `train` and `tune` call this, so opening a run loads none."""
    from rayjobs.callbacks import Callback

    for extra in ("mlflow", "wandb"):
        # Without the package, a project's own `wandb` folder would pass for it.
        if getattr(settings, extra) and not getattr(find_spec(extra), "origin", None):
            raise UserError(
                f'tracking.{extra} needs the {extra} extra. In the rayjobs checkout: pip install ".[{extra}]"'
            )
    found = [workloads.named_class(name, Callback)() for name in settings.callbacks]
    if settings.mlflow:
        from rayjobs.tracking.to_mlflow import MLflow

        found.append(MLflow(settings.mlflow))
    if settings.wandb:
        from rayjobs.tracking.to_wandb import WandB

        found.append(WandB(settings.wandb))
    return found


def lasting_path(path: str) -> str:
    """A place for a tracker's files, which outlasts a job's temporary copy of the project. It cannot be a bucket."""
    lasting = uploads.lasting(os.path.abspath(path))
    return os.path.expanduser(f"~/rayjobs/{os.path.basename(path)}") if is_uri(lasting) else lasting


def set_defaults(**variables: str) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def numbers_of(line: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in line.items() if key != "step" and isinstance(value, int | float)}


def outcome_of(summary: dict[str, Any]) -> dict[str, Any]:
    """What a tracker shows of an ended run or sweep."""
    best = summary.get("best") or {}
    found = {"status": summary["status"]} | {f"best_{key}": best.get(key) for key in ("metric", "value", "step", "id")}
    return {key: value for key, value in found.items() if value is not None}
