"""The `tracking` section: where else a run's metrics go. Addresses and credentials come only from the environment."""

from typing import Annotated

from pydantic import AfterValidator, Field

from rayjobs.settings import ConfigPath, Settings


def _a_name(name: str) -> str:
    if ":" in name:
        raise ValueError("should be a name. The tracker's address comes from the environment")
    return name


def _a_class(name: str) -> str:
    file, _, class_name = name.rpartition(":")
    if not file.endswith(".py") or not class_name.isidentifier():
        raise ValueError("should be FILE.py:Class")
    return name


Name = Annotated[str, Field(min_length=1), AfterValidator(_a_name)]


class Tracking(Settings):
    mlflow: Name | None = None
    """The MLflow experiment to log to."""
    wandb: Name | None = None
    """The Weights & Biases project to log to."""
    callbacks: list[Annotated[ConfigPath, AfterValidator(_a_class)]] = Field(default_factory=list)
    """Callbacks of your own, each as `FILE.py:Class`."""
