"""The records of one worker's lanes, from memory or from blocks fetched ahead of need."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from rayjobs.data.ordering import Slice
from rayjobs.data.planner import Deal, Planner
from rayjobs.data.records import Records
from rayjobs.data.store import BlockRef, in_file_order

LEG_BLOCKS = 256
LEG_STEPS = 5_000

Fetch = Callable[[Sequence[BlockRef]], Iterator[pa.Table]]
"""Yields the given blocks in order, reading ahead if it can."""

T = TypeVar("T")


def fetch_here(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
    return map(BlockRef.read, refs)


class _Held(Generic[T]):
    """Something per strand, kept for as long as its pool may still be dealt from."""

    def __init__(self) -> None:
        self.strands: dict[tuple[str, tuple[int, int], int], T] = {}

    def get(self, source: str, part: Slice, make: Callable[[], T]) -> T:
        assert part.strand
        key = source, part.pool, part.strand.number
        if key not in self.strands:
            # A step may span two pools, in either order of lanes, so the one before is kept too.
            pools = sorted({pool for name, pool, _ in self.strands if name == source and pool < part.pool})
            self.strands = {at: each for at, each in self.strands.items() if at[0] != source or at[1] not in pools[:-1]}
            self.strands[key] = make()
        return self.strands[key]


class Feed:
    """Serves the deals of `lanes`, in the planner's order, from the planner's position on."""

    def __init__(self, planner: Planner, lanes: range, last_step: int, fetch: Fetch) -> None:
        self.orders = planner.orders
        self.held = _Held[tuple[Records, np.ndarray, list[np.ndarray]]]()
        self.served = Counter[str]()
        """The `examples` and `tokens` served since it was last cleared."""
        self._arriving = self._stream(planner.fork(), lanes, last_step, fetch)

    def records(self, deal: Deal) -> Records | None:
        order, part = self.orders[deal.source], deal.slice
        if part is None:
            return None
        if strand := part.strand:

            def load() -> tuple[Records, np.ndarray, list[np.ndarray]]:
                records, lengths = in_file_order(islice(self._arriving, len(strand.blocks)))
                return records, lengths, order.cut_strand(strand, lengths)

            records, lengths, slices = self.held.get(deal.source, part, load)
            rows = slices[part.turn]
        else:
            assert part.rows is not None
            (records, lengths), rows = order.whole, part.rows
        self.served.update(examples=len(rows), tokens=int(lengths[rows].sum()))
        return records.take(rows) if len(rows) else None

    def close(self) -> None:
        self._arriving.close()

    def _stream(
        self, ahead: Planner, lanes: range, last_step: int, fetch: Fetch
    ) -> Generator[tuple[BlockRef, pa.Table], None, None]:
        """Blocks in the order in which `records` needs them, planned and fetched a leg at a time."""
        held = _Held[None]()
        while ahead.position.step < last_step:
            refs: list[BlockRef] = []
            leg_end = min(ahead.position.step + LEG_STEPS, last_step)
            while ahead.position.step < leg_end and len(refs) < LEG_BLOCKS:
                for source, part in ahead.next_step()[lanes.start : lanes.stop]:
                    if part and part.strand:
                        blocks = map(self.orders[source].store.block, part.strand.blocks)
                        held.get(source, part, partial(refs.extend, blocks))
            if refs:
                yield from zip(refs, fetch(refs), strict=True)
