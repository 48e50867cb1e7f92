"""Classifying one text, or matching two."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rayjobs.data.blocks import Block
from rayjobs.data.readers.base import Reader
from rayjobs.data.readers.tables import Table
from rayjobs.data.records import Encoded, Records
from rayjobs.errors import UserError
from rayjobs.models.multitask.heads.base import Batch, Head, in_batches
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.settings import Settings, Source
from rayjobs.models.multitask.tokens import Marked, Tokens, sequences
from rayjobs.task import Lane


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.inf


def label_of(value: Any) -> str:
    """A label as text, so that 1, 1.0 and " 1" are one class in every format. It is empty where there is none."""
    if not isinstance(value, str | int | float):
        return ""
    text = str(value).strip()
    number = _number(text)
    return "" if math.isnan(number) else str(int(number)) if number.is_integer() else text


def trim(first: int, second: int, room: int) -> tuple[int, int]:
    """The lengths left when the longer side loses its last token until both fit. A tie costs the second."""
    kept = min(first, max(room - second, (room + 1) // 2))
    return kept, min(second, room - kept)


class Classify(Head):
    fields: ClassVar[tuple[str, ...]] = ("text", "label")
    texts: ClassVar[tuple[str, ...]] = ("text",)
    metric = "accuracy"

    @classmethod
    def reader(cls, files: list[str], source: Source, *, labelled: bool) -> Reader:
        return Table(files, source, cls.fields if labelled else cls.texts, text=cls.texts)

    @classmethod
    def survey(cls, block: Block[Source]) -> Counter[str]:
        rows = (row for row in block.rows if all(row[field].strip() for field in cls.texts))
        return Counter(filter(None, (label_of(row["label"]) for row in rows)))

    @classmethod
    def fit(cls, name: str, counts: Counter[str], settings: Settings) -> dict[str, Any]:
        if name in settings.heads and (classes := settings.heads[name].classes):
            return {"classes": classes}
        # Labels that differ only in case are one class, under its most frequent spelling.
        spellings = {label.casefold(): label for label in sorted(counts, key=lambda label: (counts[label], label))}
        if len(spellings) < 2:
            raise UserError(
                f"the head '{name}' needs two classes or more, and its training records have {sorted(counts)}. "
                f"Check the source's columns.label and limit, or list them as task.heads.{name}.classes."
            )
        return {"classes": sorted(spellings.values(), key=lambda label: (_number(label), label))}

    def output(self) -> Output:
        return Output("SequenceClassification", self.state["classes"])

    def _fitted(self, sides: tuple[list[int], ...]) -> tuple[Marked, bool]:
        """A record's sequence, and whether it was cut."""
        room = self.settings.max_length - len(self.pieces.start) - len(self.pieces.end)
        return self.pieces.single(sides[0][:room]), len(sides[0]) > room

    def _sides(self, block: Block[Source]) -> list[tuple[list[int], ...]]:
        return list(zip(*(self.pieces.split(self.column(block, field)) for field in self.texts), strict=True))

    def _marked(self, block: Block[Source], row: int, sides: tuple[list[int], ...]) -> Marked:
        marked, cut = self._fitted(sides)
        if cut:
            block.cut(row, "longer than task.max_length")
        return marked

    def encode(self, block: Block[Source]) -> Encoded:
        classes = {label_of(label).casefold(): index for index, label in enumerate(self.state["classes"])}
        marked, labels = [], []
        for row, sides in enumerate(self._sides(block)):
            given = block.rows[row]["label"]
            label = classes.get(label_of(given).casefold())
            if not all(sides):
                block.skip(row, "empty text")
            elif label is None:
                block.malformed(row, f"its label {given!r} is not one of {', '.join(self.state['classes'][:20])}")
            else:
                marked.append(self._marked(block, row, sides))
                labels.append(label)
        return sequences(marked) | {"label": np.array(labels, np.int32)}

    def collate(self, records: Records, lane: Lane[Source]) -> Batch:
        return {"tokens": Tokens.of(records), "labels": torch.from_numpy(records.array("label"))}

    def loss(self, model: Network, batch: Batch) -> Tensor:
        return cross_entropy(model(batch["tokens"], self.name).float(), batch["labels"], reduction="sum")

    def evaluate(self, model: Network, batch: Batch) -> Mapping[str, Any]:
        logits, labels = model(batch["tokens"], self.name).float(), batch["labels"]
        return {"loss": cross_entropy(logits, labels, reduction="sum"), "accuracy": (logits.argmax(1) == labels).sum()}

    def predict(self, model: Network, block: Block[Source]) -> list[Any]:
        marked = [self._marked(block, row, sides) for row, sides in enumerate(self._sides(block))]
        classes = self.state["classes"]
        probabilities = np.empty((len(marked), len(classes)))
        for rows, tokens in in_batches(model, Records.of(sequences(marked))):
            probabilities[rows] = model(tokens, self.name).float().softmax(1).cpu().numpy()
        return [
            {"label": classes[best], "probabilities": dict(zip(classes, each, strict=True))}
            for best, each in zip(probabilities.argmax(1), probabilities.tolist(), strict=True)
        ]


class Match(Classify):
    fields = ("text", "pair", "label")
    texts = ("text", "pair")

    def _fitted(self, sides: tuple[list[int], ...]) -> tuple[Marked, bool]:
        (text, pair), room = sides, self.settings.max_length - self.pieces.pair_markers
        first, second = trim(len(text), len(pair), room)
        return self.pieces.pair(text[:first], pair[:second]), len(text) + len(pair) > room
