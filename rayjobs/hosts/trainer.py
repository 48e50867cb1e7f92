"""The `TorchTrainer` behind a gang."""

from typing import Any

from ray.train.torch import TorchTrainer


class DriverOwnedTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Ray frees a driver's placement groups by itself. The cleaner is a detached actor that asks the dashboard
        # about its trainer: without a dashboard it holds up every exit, and outlives a killed driver for ever.
        return [
            each for each in super()._create_default_callbacks() if "PlacementGroupCleaner" not in type(each).__name__
        ]
