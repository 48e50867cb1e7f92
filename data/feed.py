"""The records of one worker's lanes, from memory or from blocks fetched ahead of need."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice

import numpy as np
import pyarrow as pa

from rayjobs.data.ordering import Slice
from rayjobs.data.planner import Deal, Planner
from rayjobs.data.records import Records
from rayjobs.data.store import BlockRef, load_whole

LEG_BLOCKS = 256
LEG_STEPS = 5_000

Fetch = Callable[[Sequence[BlockRef]], Iterator[pa.Table]]
"""Yields the given blocks in order, reading ahead if it can."""


def fetch_here(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
    return map(BlockRef.read, refs)


def _blocks_of(part: Slice) -> np.ndarray:
    """Each row's block, by its place in the pool."""
    return np.searchsorted(part.pool.block_starts, part.rows, side="right") - 1


class Feed:
    """Serves the deals of `lanes`, in the planner's order, from the planner's position on."""

    def __init__(self, planner: Planner, lanes: range, last_step: int, fetch: Fetch) -> None:
        self.orders = planner.orders
        self.pools: dict[str, tuple[int, int]] = {}
        self.held: dict[str, dict[int, Records]] = {}
        """Per source, the blocks of its current pool that were needed so far."""
        self.arriving = self._stream(planner.fork(), lanes, last_step, fetch)

    def records(self, deal: Deal) -> Records | None:
        if deal.slice is None or not len(rows := deal.slice.rows):
            return None
        order, pool = self.orders[deal.source], deal.slice.pool
        if not order.streamed:
            return load_whole(order.store)[0].take(rows)
        if self.pools.get(deal.source) != pool.key:
            self.pools[deal.source], self.held[deal.source] = pool.key, {}
        held, blocks = self.held[deal.source], _blocks_of(deal.slice)
        parts = []
        for block in np.unique(blocks).tolist():
            if block not in held:
                held[block] = next(self.arriving)
            parts.append(held[block].take(rows[blocks == block] - pool.block_starts[block]))
        return Records.concat(parts)

    def close(self) -> None:
        self.arriving.close()

    def _stream(self, ahead: Planner, lanes: range, last_step: int, fetch: Fetch) -> Generator[Records, None, None]:
        """Blocks in the order in which `records` first needs them, planned a leg at a time."""
        needs = self._needs(ahead, lanes, last_step)
        while steps := list(_leg(needs)):
            if refs := [ref for step in steps for ref in step]:
                yield from map(BlockRef.records, refs, fetch(refs))

    def _needs(self, ahead: Planner, lanes: range, last_step: int) -> Iterator[list[BlockRef]]:
        seen: dict[str, tuple[tuple[int, int], set[int]]] = {}
        while ahead.position.step < last_step:
            refs = []
            for source, part in ahead.next_step()[lanes.start : lanes.stop]:
                if part is None or not self.orders[source].streamed:
                    continue
                if source not in seen or seen[source][0] != part.pool.key:
                    seen[source] = part.pool.key, set()
                new = [block for block in np.unique(_blocks_of(part)).tolist() if block not in seen[source][1]]
                seen[source][1].update(new)
                refs += [self.orders[source].store.block(int(part.pool.blocks[block])) for block in new]
            yield refs


def _leg(needs: Iterator[list[BlockRef]]) -> Iterator[list[BlockRef]]:
    blocks = 0
    for refs in islice(needs, LEG_STEPS):
        yield refs
        if (blocks := blocks + len(refs)) >= LEG_BLOCKS:
            return
