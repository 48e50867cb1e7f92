"""A split's raw records, divided into portions that can be prepared apart, with `limit` and `holdout` applied."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from rayjobs.data.blocks import BLOCK_BYTES, Block, Notes, good_rows, in_blocks
from rayjobs.data.randomness import draws, key_of
from rayjobs.data.readers.base import Piece, Reader
from rayjobs.data.readers.text import PIECE_BYTES
from rayjobs.data.sources import Source, Split
from rayjobs.errors import UserError

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Applies a function to items and yields the results in order: the built-in `map`, or a Ray Data job."""

SAMPLE_SPOTS = 32


@dataclass(frozen=True)
class Portion:
    reader: Reader
    pieces: tuple[Piece, ...]
    take: int | None = None
    """Read only this many records."""
    held: frozenset[int] | None = None
    """The records, from 0 in this portion, that belong to validation. Training has the rest."""
    head: int | None = None
    """Stop at the record that reaches this many bytes."""

    def blocks(self, source: Source, split: Split, notes: Notes) -> Iterator[Block[Any]]:
        from_training = self.held is not None and split != "train"
        numbers = count() if self.take is None else iter(range(self.take))
        room = math.inf if self.head is None else self.head
        for piece in self.pieces:
            # What the reader skips is counted once, for training.
            rows = good_rows(self.reader.read(piece), piece, source, Notes() if from_training else notes)
            if self.take is not None or self.held is not None:
                rows = self._chosen(rows, numbers, from_training)
            for block in in_blocks(rows, piece, source, split, notes, min(room, BLOCK_BYTES)):
                yield block
                if (room := room - block.size) <= 0:
                    return

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def _chosen(self, rows: Iterator[Any], numbers: Iterator[int], held_out: bool) -> Iterator[Any]:
        for row in rows:
            number = next(numbers)
            if self.held is None or (number in self.held) == held_out:
                yield row
            if number + 1 == self.take:
                return


def _grouped(reader: Reader) -> list[Portion]:
    groups: list[list[Piece]] = []
    size = 0
    for piece in reader.pieces():
        if not groups or size + piece.size > PIECE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(piece)
        size += piece.size
    return [Portion(reader, tuple(group)) for group in groups]


def _counts(item: tuple[Portion, Source], most: int | None = None) -> list[int]:
    """The records in each of a portion's pieces, up to the one that reaches `most` in all."""
    portion, source = item
    counts: list[int] = []
    for piece in portion.pieces:
        rows = good_rows(portion.reader.read(piece), piece, source, Notes())
        counts.append(sum(1 for _ in islice(rows, most and most - sum(counts))))
        if sum(counts) == most:
            break
    return counts


def held_out(total: int, holdout: float) -> np.ndarray:
    """One record from each of as many equal stretches, so that sorted files give a fair sample."""
    wanted = int(holdout) if holdout >= 1 else max(round(total * holdout), 1)
    if wanted >= total:
        return np.arange(total)
    edges = np.arange(wanted + 1) * total // wanted
    return edges[:-1] + (draws(key_of("holdout"), wanted) % np.diff(edges).astype(np.uint64)).astype(np.int64)


def sampled(parts: list[Portion], size: float) -> list[Portion]:
    """About `size` bytes in all, from the heads of portions that lie evenly over the files."""
    ends = np.cumsum([0, *(part.size for part in parts)])[1:]
    if not parts or ends[-1] <= size:
        return parts
    spots = Counter(np.searchsorted(ends, (np.arange(SAMPLE_SPOTS) + 0.5) * ends[-1] / SAMPLE_SPOTS).tolist())
    return [replace(parts[at], head=math.ceil(size * share / SAMPLE_SPOTS)) for at, share in spots.items()]


def _limited(parts: list[Portion], source: Source, limit: int) -> tuple[list[Portion], list[int]]:
    """The portions that hold the first `limit` records, and how many each has."""
    sizes: list[int] = []
    for index, part in enumerate(parts):
        counts = _counts((part, source), limit - sum(sizes))
        sizes.append(sum(counts))
        if sum(sizes) == limit:
            return [*parts[:index], replace(part, pieces=part.pieces[: len(counts)], take=sizes[-1])], sizes
    return parts, sizes


def _with_holdout(parts: list[Portion], sizes: list[int], source: Source) -> list[Portion]:
    if not source.holdout or not (total := sum(sizes)):
        return parts
    held = held_out(total, source.holdout)
    if len(held) == total:
        raise UserError(
            f"sources.{source.name}.holdout takes all {total} records. Lower it, to leave some to train on."
        )
    starts = np.cumsum([0, *sizes[:-1]])
    shares = np.split(held, np.searchsorted(held, starts[1:]))
    return [
        replace(part, held=frozenset((share - start).tolist()))
        for part, share, start in zip(parts, shares, starts, strict=True)
    ]


def portions(reader: Reader, source: Source, *, training_files: bool, mapper: Mapper) -> list[Portion]:
    parts = _grouped(reader)
    if not training_files or not (source.limit or source.holdout):
        return parts
    if source.limit:
        parts, sizes = _limited(parts, source, source.limit)
    else:
        sizes = [sum(counts) for counts in mapper(_counts, [(part, source) for part in parts])]
    return _with_holdout(parts, sizes, source)
