"""The `tracking` section: where else a run's metrics go."""

from rayjobs.settings import Settings


class Tracking(Settings):
    pass
