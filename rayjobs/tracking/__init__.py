"""Experiment trackers, as callbacks."""

from typing import TYPE_CHECKING

from rayjobs.callbacks import Callback

if TYPE_CHECKING:
    from rayjobs.config.tracking import Tracking


def trackers(settings: "Tracking") -> list[Callback]:
    """The callbacks that a config asks for."""
    return []
