"""A config as it stands at each step, once its `changes` are applied."""

from bisect import bisect_right

from rayjobs.config.loading import with_values
from rayjobs.config.schema import Config


class Stages:
    def __init__(self, config: Config) -> None:
        self.starts = [change.step for change in config.changes]
        self.configs = [config.model_copy(update={"changes": []})]
        for index, change in enumerate(config.changes):
            self.configs.append(with_values(self.configs[-1], change.set, f"changes.{index}"))

    def at(self, step: int) -> Config:
        """The settings once `step` steps are done."""
        return self.configs[bisect_right(self.starts, step)]
