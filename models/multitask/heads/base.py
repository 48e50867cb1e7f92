"""The part of the task that differs between kinds of head."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from rayjobs.data.batching import by_length
from rayjobs.data.blocks import Block
from rayjobs.data.readers.base import Reader
from rayjobs.data.records import Encoded, Records
from rayjobs.errors import UserError
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.settings import Settings, Source
from rayjobs.models.multitask.tokens import Pieces, Tokens
from rayjobs.task import Lane, device_of, to_device

PREDICT_TOKENS = {"cpu": 2048, "cuda": 16384}
"""The size of a batch in `predict`. A CPU is fastest while a batch's activations stay in its cache."""

Batch = dict[str, Any]


class Head(ABC):
    """Class methods run before the task has a state. The rest mirror the methods of `Task`."""

    fields: ClassVar[tuple[str, ...]]
    """What a source's `columns` may name."""
    texts: ClassVar[tuple[str, ...]]
    """The fields that the backbone reads."""
    metric: ClassVar[str]

    def __init__(self, name: str, settings: Settings, pieces: Pieces, state: dict[str, Any]) -> None:
        self.name, self.settings, self.pieces, self.state = name, settings, pieces, state

    @classmethod
    @abstractmethod
    def reader(cls, files: list[str], source: Source, *, labelled: bool) -> Reader: ...

    @classmethod
    def survey(cls, block: Block[Source]) -> Counter[str]:
        return Counter()

    @classmethod
    def fit(cls, name: str, counts: Counter[str], settings: Settings) -> dict[str, Any]:
        """The head's own state, from the surveys of all its sources."""
        return {}

    @abstractmethod
    def output(self) -> Output: ...

    @abstractmethod
    def encode(self, block: Block[Source]) -> Encoded: ...

    def lengths(self, records: Records) -> np.ndarray:
        return records.lengths("ids")

    @abstractmethod
    def collate(self, records: Records, lane: Lane[Source]) -> Batch: ...

    def count(self, records: Records, batch: Batch) -> int:
        return len(records)

    @abstractmethod
    def loss(self, model: Network, batch: Batch) -> Tensor: ...

    @abstractmethod
    def evaluate(self, model: Network, batch: Batch) -> Mapping[str, Any]: ...

    def metrics(self, totals: dict[str, Any]) -> dict[str, Any]:
        count = totals["count"]
        return {name: total if name == "count" else total / count for name, total in totals.items()}

    @abstractmethod
    def predict(self, model: Network, block: Block[Source]) -> list[Any]: ...

    def column(self, block: Block[Source], field: str) -> list[str]:
        """One text per row. Readers have checked theirs, but rows may also come straight from Python."""
        for line, row in zip(block.lines, block.rows, strict=True):
            if not isinstance(row.get(field), str):
                raise UserError(f"record {line} has no text under '{field}', which the head '{self.name}' reads.")
        return [row[field] for row in block.rows]


def in_batches(model: Network, records: Records) -> Iterator[tuple[np.ndarray, Tokens]]:
    """Sequences in batches of like length, on the model's device, with their rows in `records`."""
    device = device_of(model)
    for rows in by_length(records.lengths("ids"), PREDICT_TOKENS.get(device.type, 4096)):
        yield rows, to_device(Tokens.of(records.take(rows)), device)
