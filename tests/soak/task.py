"""The toy task, which also tells the soak how far the work is and which process does it."""

import os
import time
from collections import Counter

from tests.toy import Toy

ROWS_PER_BEAT = 100


class Beating(Toy):
    class Settings(Toy.Settings):
        beats: str
        """A file that gains this process's id, in eight bytes, for each lane trained and each few rows prepared."""
        pace: float = 0.0

    def beat(self):
        with open(self.settings.beats, "ab") as file:
            file.write(os.getpid().to_bytes(8, "little"))
        time.sleep(self.settings.pace)

    def survey(self, block):
        for _ in range(len(block.rows) // ROWS_PER_BEAT):
            self.beat()
        return Counter(rows=len(block.rows))

    def fit(self, counts):
        return {name: each["rows"] for name, each in counts.items()}

    def encode(self, block):
        self.survey(block)
        return super().encode(block)

    def loss(self, model, batch, lane):
        if lane.split == "train":
            self.beat()
        return super().loss(model, batch, lane)
