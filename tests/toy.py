"""Small tasks to plug in. A record is a line of whole numbers; the model learns each one's remainder by 3."""

import os
import random
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import rayjobs


class Network(nn.Module):
    def __init__(self, settings, sources):
        super().__init__()
        self.body = nn.Embedding(64, settings.width)
        self.norm = nn.BatchNorm1d(settings.width) if settings.batch_norm else nn.Identity()
        self.dropout = nn.Dropout(settings.dropout)
        self.heads = nn.ModuleDict({name: nn.Linear(settings.width, 3) for name in sources})

    def forward(self, tokens, source):
        return self.heads[source](self.dropout(self.norm(self.body(tokens % 64)).tanh()))


class Toy(rayjobs.Task):
    class Settings(rayjobs.Settings):
        width: int = 8
        dropout: float = 0.0
        batch_norm: bool = False
        most: int = 1000
        lang: str = "en"
        scores: list[float | str] = []  # noqa: RUF012
        """The `score` metric at each evaluation."""
        every: int = 1
        """Steps per entry of `scores`."""
        fail_at: int = 0
        fail_rank: int | None = None
        """Fail only on this worker."""
        signal_at: dict[str, str] = {}  # noqa: RUF012
        """Signals to send this process at given steps, each once per marker folder."""
        markers: str = ""
        sleep: float = 0.0

    knobs = ("scale",)

    def encoding(self):
        return self.settings.most

    def encode(self, block):
        records = []
        for index, row in enumerate(block.rows):
            tokens = [int(word) for word in row["text"].split()]
            if len(tokens) > self.settings.most:
                block.skip(index, "longer than task.most")
            else:
                records.append({"tokens": tokens})
        return records

    def build_model(self):
        return Network(self.settings, self.sources)

    def collate(self, records, lane):
        return torch.from_numpy(records.flat("tokens"))

    def count(self, records, batch):
        return len(batch)

    def loss(self, model, batch, lane):
        settings = self.settings
        if lane.split == "train":
            time.sleep(settings.sleep)
            if lane.step == settings.fail_at and settings.fail_rank in (
                None,
                torch.distributed.is_initialized() and torch.distributed.get_rank(),
            ):
                raise ZeroDivisionError("the toy's own bug")
            if (name := settings.signal_at.get(str(lane.step))) and not (
                marker := Path(settings.markers, f"sent-{lane.step}")
            ).exists():
                marker.touch()
                os.kill(os.getpid(), getattr(signal, name))
        logits = model(batch, lane.source.name) * lane.knobs.get("scale", 1.0)
        return functional.cross_entropy(logits, batch % 3, reduction="sum")

    def evaluate(self, model, batch, lane):
        totals = {"loss": self.loss(model, batch, lane)}
        if scores := self.settings.scores:
            totals["score"] = float(scores[min(lane.step // self.settings.every, len(scores)) - 1]) * len(batch)
        return totals

    def predict(self, model, block):
        tokens = [torch.tensor([int(word) for word in row["text"].split()]) for row in block.rows]
        return [model(each, block.source.name).argmax(1).tolist() for each in tokens]


class Fixed(Toy):
    """Right on a record exactly when its first number is below 7."""

    def collate(self, records, lane):
        return torch.from_numpy(records.padded("tokens")[:, 0])

    def evaluate(self, model, batch, lane):
        return {"accuracy": (batch < 7).sum(), "loss": (batch / 3).double().sum()}


class FromDataset(rayjobs.Task):
    """No files: a map-style Dataset whose items are noisy, by Python's own generator."""

    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + random.random() / 100, y

    def dataset(self, source, split):
        x = torch.linspace(-1, 1, 40 if split == "train" else 9)[:, None]
        return self.Noisy(x, 3 * x - 1)

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, model, batch, lane):
        return functional.mse_loss(model(batch[0]), batch[1], reduction="sum")
