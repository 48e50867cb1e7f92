"""The order of one source: passes of pools of slices, where a slice is the records of one lane.

The order is a pure function of the seed and the data, so any worker can seek to any position.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from rayjobs.data.batching import cut, cut_into
from rayjobs.data.randomness import key_of, permutation
from rayjobs.data.records import Records
from rayjobs.data.sources import Batch
from rayjobs.data.store import Store, load_whole

STRAND_BLOCKS = 16
SORT_BATCHES = 100
SPARE = 1.03
"""A strand gets this many token batches for each that it is expected to fill."""
TRIAL_RECORDS = 1 << 16


class Cursor(NamedTuple):
    """The next slice of a source."""

    passes: int = 0
    pool: int = 0
    slice: int = 0


class Strand(NamedTuple):
    """Blocks of a streamed source that are shuffled together, and that mostly feed one lane."""

    key: int
    number: int
    blocks: tuple[int, ...]
    slices: int
    size: int


class Slice(NamedTuple):
    """For a source in memory, its rows. For a streamed one, a strand and a turn in it."""

    rows: np.ndarray | None = None
    strand: Strand | None = None
    turn: int = 0
    pool: tuple[int, int] = (0, 0)

    @property
    def empty(self) -> bool:
        return self.rows is not None and not len(self.rows)


@dataclass(frozen=True)
class _WholePool:
    rows: np.ndarray
    bounds: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, at: int) -> Slice:
        return Slice(self.rows[self.bounds[at] : self.bounds[at + 1]])


class Order:
    """A source in memory is one pool, cut into whole steps that are divided among the lanes, so its steps do not
    depend on the number of lanes. A streamed one is planned from its manifest alone, with a strand for each lane
    that it can expect, so a worker reads only its own lanes' blocks."""

    def __init__(self, store: Store, batch: Batch, key: int, memory_bytes: float, share: float = 1.0) -> None:
        self.store = store
        self.batch = batch
        self.key = key
        self.streamed = store.bytes > memory_bytes
        self.strands = max(round(batch.lanes * share), 1)
        self.pools = 1
        if self.streamed:
            # Half the bound, since a step may span two pools.
            fitting = int(memory_bytes / 2 / (store.bytes / store.blocks) / self.strands)
            self.pools = -(-store.blocks // (min(max(fitting, 1), STRAND_BLOCKS) * self.strands))
        # More than one, since the feed looks ahead.
        self.pool = lru_cache(4)(self._streamed_pool) if self.streamed else lru_cache(2)(self._whole_pool)
        self._block_order = lru_cache(2)(lambda passes: permutation(key_of(key, "blocks", passes), store.blocks))

    @cached_property
    def whole(self) -> tuple[Records, np.ndarray]:
        """The records and lengths of a source that is not streamed."""
        return load_whole(self.store)

    def take(self, cursor: Cursor, lanes: int) -> tuple[list[Slice], Cursor]:
        """The next slices, fewer if the pass ends first, and the cursor after them."""
        passes, index, at = cursor
        pool = self.pool(passes, index)
        slices: list[Slice] = []
        # Empty slices fill out a short step. They are dealt, but never start a step.
        while len(slices) < lanes or pool[at].empty:
            slices.append(pool[at])
            at += 1
            if at == len(pool):
                index, at = index + 1, 0
                if index == self.pools:
                    passes, index = passes + 1, 0
                    break
                pool = self.pool(passes, index)
        # By strand, so that each stays with the same lanes, and so with the same workers.
        dealt = sorted(slices[:lanes], key=lambda each: each.strand.number if each.strand else 0)
        return dealt, Cursor(passes, index, at)

    def epochs(self, cursor: Cursor) -> float:
        """How many passes lie before a cursor."""
        within = cursor.slice / len(self.pool(cursor.passes, cursor.pool)) if cursor.slice else 0
        return cursor.passes + (cursor.pool + within) / self.pools

    def _whole_pool(self, passes: int, index: int) -> _WholePool:
        rows, steps = self._batches(self.whole[1], self.batch.size, key_of(self.key, passes, index))
        share, spare = np.divmod(np.diff(steps)[:, None], self.batch.lanes)
        lane = np.arange(self.batch.lanes)
        return _WholePool(rows, np.append(steps[:-1, None] + lane * share + np.minimum(lane, spare), len(rows)))

    def _streamed_pool(self, passes: int, index: int) -> list[Slice]:
        total, lanes = self.store.blocks, self.batch.lanes
        blocks = self._block_order(passes)[index * total // self.pools : (index + 1) * total // self.pools]
        strands = []
        for number, own in enumerate(np.array_split(blocks, min(self.strands, len(blocks)))):
            records, tokens = self.store.sizes(own)
            size = max((self.batch.size + lanes - 1 - number) // lanes, 1)
            slices = math.ceil(records / size if self.batch.unit == "examples" else tokens * self._padding / size)
            key = key_of(self.key, passes, index, number)
            strands.append(Strand(key, number, tuple(own.tolist()), min(max(slices, 1), records), size))
        turns = range(max(strand.slices for strand in strands))
        return [Slice(None, each, turn, (passes, index)) for turn in turns for each in strands if turn < each.slices]

    @cached_property
    def _padding(self) -> float:
        """The room in token batches that a token takes, found by cutting a strand of likely lengths."""
        records = min(-(-self.store.records // (self.pools * self.strands)), TRIAL_RECORDS)
        lengths, size = self.store.likely_lengths(records), max(self.batch.size // self.batch.lanes, 1)
        batches = len(self._batches(lengths, size, 0)[1]) - 1
        # The last batch counts as half full, since each strand's count is rounded up.
        return SPARE * (batches - 0.5) * size / max(int(lengths.sum()), 1)

    def cut_strand(self, strand: Strand, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A strand's rows in the order of its slices, and their bounds, once its blocks are at hand."""
        return self._batches(lengths, strand.size, strand.key, strand.slices)

    def _batches(self, lengths: np.ndarray, size: int, key: int, count: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Shuffled rows, and the bounds of their batches: `count` of them, if that is given."""
        unit = self.batch.unit
        rows = permutation(key, len(lengths))
        if sort := unit == "tokens" if self.batch.sort is None else self.batch.sort:
            # Sorting all of a pool gives every pass the same number of token batches.
            window = np.arange(len(rows)) // (size * SORT_BATCHES if unit == "examples" else len(rows))
            rows = rows[np.lexsort((lengths[rows], window))]
        bounds = cut_into(lengths[rows], size, count) if count and unit == "tokens" else cut(lengths[rows], size, unit)
        if not sort:
            return rows, bounds
        shuffled = permutation(key_of(key, "batches"), len(bounds) - 1)
        sizes = np.diff(bounds)[shuffled]
        moved = np.append(0, np.cumsum(sizes))
        return rows[np.repeat(bounds[shuffled] - moved[:-1], sizes) + np.arange(len(rows))], moved
