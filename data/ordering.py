"""The order of one source: passes of pools of slices, where a slice is the records of one lane.

The order is a pure function of the seed and the record lengths, so any worker can seek to any position.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rayjobs.data.batching import cut
from rayjobs.data.randomness import key_of, permutation
from rayjobs.data.sources import Batch
from rayjobs.data.store import Store, load_whole

STRAND_BLOCKS = 16
SORT_BATCHES = 100


class Cursor(NamedTuple):
    """The next slice of a source."""

    passes: int = 0
    pool: int = 0
    slice: int = 0


@dataclass(frozen=True)
class Pool:
    """Records that are shuffled together: a whole source that fits in memory, or some blocks of one that does not."""

    key: tuple[int, int]
    """Its pass, and its place in that pass."""
    rows: np.ndarray
    """The pool's rows in training order."""
    bounds: np.ndarray
    """Where each slice starts in `rows`, and then the end."""
    tokens: np.ndarray
    """The tokens before each bound."""
    blocks: np.ndarray
    """The store's blocks whose rows, end to end, are the pool's. Empty for a source in memory."""
    block_starts: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1


class Slice(NamedTuple):
    pool: Pool
    at: int

    @property
    def rows(self) -> np.ndarray:
        return self.pool.rows[self.pool.bounds[self.at] : self.pool.bounds[self.at + 1]]

    @property
    def tokens(self) -> int:
        return int(self.pool.tokens[self.at + 1] - self.pool.tokens[self.at])


class Order:
    """A source in memory is cut into whole steps, each divided among the lanes, so its steps do not depend on the
    number of lanes. A streamed one gives each lane a strand of blocks, so a worker fetches only its own lanes'."""

    def __init__(self, store: Store, batch: Batch, key: int, memory_bytes: float) -> None:
        self.store = store
        self.batch = batch
        self.key = key
        self.streamed = store.bytes > memory_bytes
        self.pools = 1
        if self.streamed:
            # Half the bound, since a step may span two pools.
            fitting = int(memory_bytes / 2 / (store.bytes / store.blocks) / batch.lanes)
            self.pools = -(-store.blocks // (min(max(fitting, 1), STRAND_BLOCKS) * batch.lanes))
        # A few, since the feed looks ahead.
        self.pool = lru_cache(maxsize=4 if self.streamed else 1)(self._pool)
        self._block_order = lru_cache(maxsize=2)(
            lambda passes: permutation(key_of(key, "blocks", passes), store.blocks)
        )

    def take(self, cursor: Cursor, lanes: int) -> tuple[list[Slice], Cursor]:
        """The next slices, fewer if the pass ends first, and the cursor after them."""
        passes, index, at = cursor
        pool = self.pool(passes, index)
        slices: list[Slice] = []
        # Empty slices fill out a short step. They are dealt, but never start a step.
        while len(slices) < lanes or pool.bounds[at] == pool.bounds[at + 1]:
            slices.append(Slice(pool, at))
            at += 1
            if at == len(pool):
                index, at = index + 1, 0
                if index == self.pools:
                    return slices[:lanes], Cursor(passes + 1)
                pool = self.pool(passes, index)
        return slices[:lanes], Cursor(passes, index, at)

    def epochs(self, cursor: Cursor) -> float:
        """How many passes lie before a cursor."""
        within = cursor.slice / len(self.pool(cursor.passes, cursor.pool)) if cursor.slice else 0
        return cursor.passes + (cursor.pool + within) / self.pools

    def _pool(self, passes: int, index: int) -> Pool:
        key, lanes = key_of(self.key, passes, index), self.batch.lanes
        if self.streamed:
            total = self.store.blocks
            blocks = self._block_order(passes)[index * total // self.pools : (index + 1) * total // self.pools]
            by_block = [self.store.block(number).lengths() for number in blocks.tolist()]
            lengths, starts = np.concatenate(by_block), np.cumsum([0, *map(len, by_block)])
            edges = np.unique(starts[np.arange(lanes + 1) * len(blocks) // lanes])
            strands = []
            for lane in range(len(edges) - 1):
                size = max((self.batch.size + lanes - 1 - lane) // lanes, 1)
                own = self._batches(lengths[edges[lane] : edges[lane + 1]], size, key_of(key, lane))
                strands.append([rows + edges[lane] for rows in np.split(own[0], own[1][1:-1])])
            turns = range(max(map(len, strands)))
            slices = [strand[turn] for turn in turns for strand in strands if turn < len(strand)]
            rows, bounds = np.concatenate(slices), np.cumsum([0, *map(len, slices)])
        else:
            blocks = starts = np.empty(0, np.int64)
            lengths = load_whole(self.store)[1]
            rows, steps = self._batches(lengths, self.batch.size, key)
            share, spare = np.divmod(np.diff(steps)[:, None], lanes)
            lane = np.arange(lanes)
            bounds = np.append(steps[:-1, None] + lane * share + np.minimum(lane, spare), len(rows))
        return Pool((passes, index), rows, bounds, np.append(0, np.cumsum(lengths[rows]))[bounds], blocks, starts)

    def _batches(self, lengths: np.ndarray, size: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """Shuffled rows, and the bounds of their batches."""
        unit = self.batch.unit
        rows = permutation(key, len(lengths))
        if not (unit == "tokens" if self.batch.sort is None else self.batch.sort):
            return rows, cut(lengths[rows], size, unit)
        # Sorting all of a pool gives every pass the same number of token batches.
        window = np.arange(len(rows)) // (size * SORT_BATCHES if unit == "examples" else len(rows))
        rows = rows[np.lexsort((lengths[rows], window))]
        bounds = cut(lengths[rows], size, unit)
        shuffled = permutation(key_of(key, "batches"), len(bounds) - 1)
        sizes = np.diff(bounds)[shuffled]
        moved = np.append(0, np.cumsum(sizes))
        return rows[np.repeat(bounds[shuffled] - moved[:-1], sizes) + np.arange(len(rows))], moved
