"""Train and tune PyTorch models on Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayjobs.callbacks import Callback
    from rayjobs.data.sources import Source
    from rayjobs.errors import RunFailed, UserError
    from rayjobs.settings import Settings
    from rayjobs.supervised import Supervised
    from rayjobs.task import Lane, Phase, Task
    from rayjobs.trained import load
    from rayjobs.training import train
    from rayjobs.tuning.sweep import tune

__all__ = [
    "Callback",
    "Lane",
    "Phase",
    "RunFailed",
    "Settings",
    "Source",
    "Supervised",
    "Task",
    "UserError",
    "load",
    "train",
    "tune",
]

_HOMES = {
    "Callback": "callbacks",
    "Lane": "task",
    "Phase": "task",
    "RunFailed": "errors",
    "Settings": "settings",
    "Source": "data.sources",
    "Supervised": "supervised",
    "Task": "task",
    "UserError": "errors",
    "load": "trained",
    "train": "training",
    "tune": "tuning.sweep",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `--help` and config errors come before the seconds that torch and Ray take to import.
    if name not in _HOMES:
        raise AttributeError(f"module 'rayjobs' has no attribute {name!r}")
    return getattr(import_module(f"rayjobs.{_HOMES[name]}"), name)
