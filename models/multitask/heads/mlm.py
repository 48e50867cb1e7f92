"""Masked language modelling."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rayjobs.data.blocks import Block
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Row
from rayjobs.data.readers.tables import Table
from rayjobs.data.readers.text import TextLines
from rayjobs.data.records import Encoded, Records
from rayjobs.errors import UserError
from rayjobs.models.multitask.heads.base import Batch, Head, in_batches
from rayjobs.models.multitask.network import Network, Output
from rayjobs.models.multitask.settings import Source
from rayjobs.models.multitask.tokens import Marked, Tokens, sequences
from rayjobs.task import Lane

PALM_LINE = re.compile(r"(?:[0-9]+(?: [0-9]+)*;){3}-?[0-9]+")


class Lines(TextLines):
    """Lines of text or, where a file starts with one, PALM's lines of `ids;segments;positions;label`."""

    def read(self, piece: Piece) -> Iterator[Item]:
        first = next((item for _, item in super().read(Piece(piece.file, 0)) if isinstance(item, dict)), None)
        numeric = first and PALM_LINE.fullmatch(first["text"].strip())
        for number, item in super().read(piece):
            yield number, _palm(item["text"].strip()) if numeric and isinstance(item, dict) else item


def _palm(line: str) -> Row | Malformed:
    if PALM_LINE.fullmatch(line):
        ids, segments, positions = ([int(number) for number in field.split()] for field in line.split(";")[:3])
        second = segments.count(0)
        if segments == [0] * second + [1] * (len(ids) - second) and positions == list(range(len(segments))):
            return {"ids": ids, "second": second}
    return Malformed("it should be ids;segments;positions;label, with segments of 0 then 1 and positions from 0")


def mask(
    ids: np.ndarray, lengths: np.ndarray, draws: np.ndarray, rate: float, markers: list[int], mask_id: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The corrupted ids, and which are selected. `ids` is [tokens], and `draws` is [3, tokens], uniform in [0, 1)."""
    order = np.where(np.isin(ids, markers), np.inf, draws[0])
    selected = order < rate
    corrupted = np.where(selected & (draws[1] < 0.9), np.where(draws[1] < 0.8, mask_id, draws[2] * size), ids)
    corrupted = corrupted.astype(ids.dtype)
    # A sequence with no change has its token with the lowest draw masked.
    starts = np.cumsum(lengths) - lengths
    unchanged = ~np.logical_or.reduceat(corrupted != ids, starts)
    forced = unchanged.repeat(lengths) & (order == np.minimum.reduceat(order, starts).repeat(lengths)) & (order < 1)
    corrupted[forced] = mask_id
    return corrupted, np.flatnonzero(selected | forced)


class MaskedLM(Head):
    fields = texts = ("text",)
    metric = "loss"

    @classmethod
    def reader(cls, files: list[str], source: Source, *, labelled: bool) -> Reader:
        if source.columns or any(map(source.format_of, files)):
            return Table(files, source, cls.fields, text=cls.texts)
        return Lines(files)

    @property
    def mask_id(self) -> int:
        if self.pieces.mask is None:
            raise UserError(f"task.backbone has no mask token, which the head '{self.name}' needs.")
        return self.pieces.mask

    def output(self) -> Output:
        return Output("MaskedLM")

    def _parts(self, ids: list[int]) -> list[Marked]:
        """A long text becomes several sequences, so nothing is lost."""
        room = self.settings.max_length - len(self.pieces.start) - len(self.pieces.end)
        return [self.pieces.single(ids[start : start + room]) for start in range(0, len(ids), room)]

    def encode(self, block: Block[Source]) -> Encoded:
        marked, start, markers = [], self.pieces.start, set(self.pieces.markers)
        for row, split in enumerate(self.pieces.split([row.get("text", "") for row in block.rows])):
            ids = block.rows[row].get("ids")
            if markers.issuperset(ids or split):
                block.skip(row, "empty text")
            elif ids is None:
                marked += [part for part in self._parts(split) if not markers.issuperset(part.ids)]
            elif ids[: len(start)] != start or max(ids) >= self.pieces.size:
                block.malformed(row, "its ids are from another vocabulary than the backbone's")
            elif len(ids) > self.settings.max_length:
                block.skip(row, "longer than task.max_length")
            else:
                marked.append(Marked(ids, block.rows[row]["second"]))
        return sequences(marked)

    def collate(self, records: Records, lane: Lane[Source]) -> Batch:
        tokens, lengths, pieces = Tokens.of(records), records.lengths("ids"), self.pieces
        if lane.split == "train":
            draws = lane.rng.random((3, len(tokens.ids)))
        else:  # keyed by the record, so that a score depends on neither the batch size nor the seed
            each = zip(records.numbers.tolist(), lengths, strict=True)
            draws = np.concatenate([np.random.default_rng(number).random((3, length)) for number, length in each], 1)
        masked = mask(
            tokens.ids.numpy(), lengths, draws, self.settings.mask_rate, pieces.markers, self.mask_id, pieces.size
        )
        corrupted, selected = map(torch.from_numpy, masked)
        return {"tokens": tokens._replace(ids=corrupted), "selected": selected, "targets": tokens.ids[selected]}

    def count(self, records: Records, batch: Batch) -> int:
        return len(batch["targets"])

    def loss(self, model: Network, batch: Batch) -> Tensor:
        return model.masked_loss(batch["tokens"], self.name, batch["selected"], batch["targets"])

    def evaluate(self, model: Network, batch: Batch) -> Mapping[str, Any]:
        logits, targets = model(batch["tokens"], self.name, batch["selected"]).float(), batch["targets"]
        return {
            "loss": cross_entropy(logits, targets, reduction="sum"),
            "accuracy": (logits.argmax(1) == targets).sum(),
        }

    def predict(self, model: Network, block: Block[Source]) -> list[Any]:
        """The likeliest pieces for each mask token in a text."""
        parts = [self._parts(ids) for ids in self.pieces.split(self.column(block, "text"))]
        records = Records.of(sequences([part for each in parts for part in each]))
        found: list[list[Any]] = [[] for _ in range(len(records))]
        for rows, tokens in in_batches(model, records):
            selected = (tokens.ids == self.mask_id).nonzero()[:, 0]
            owners = rows.repeat(records.lengths("ids")[rows])[selected.cpu().numpy()]
            probabilities = model(tokens, self.name, selected).float().softmax(1)[:, : self.pieces.size]
            best = probabilities.topk(min(self.settings.n_best, self.pieces.size))
            for owner, values, ids in zip(owners, best.values.tolist(), best.indices.tolist(), strict=True):
                words = map(self.pieces.tokenizer.id_to_token, ids)
                found[owner].append([{"token": word, "probability": p} for word, p in zip(words, values, strict=True)])
        in_order = iter(found)
        return [{"masks": [guesses for _ in each for guesses in next(in_order)]} for each in parts]
