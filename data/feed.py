"""The records of one worker's lanes, from memory or from blocks fetched ahead of need."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rayjobs.data.ordering import Order, Slice, Strand
from rayjobs.data.planner import Deal, Planner
from rayjobs.data.records import Records
from rayjobs.data.store import BlockRef, joined

LEG_BLOCKS = 256
LEG_STEPS = 5_000
"""A leg is the strands that are planned and fetched together. It ends at either of these."""

Fetch = Callable[[Sequence[BlockRef]], Iterator[pa.Table]]
"""Yields the given blocks in order, reading ahead if it can."""

T = TypeVar("T")


def fetch_here(refs: Sequence[BlockRef]) -> Iterator[pa.Table]:
    return map(BlockRef.read, refs)


class _Loaded(NamedTuple):
    """A strand's records in the order of its slices, the bounds of those, and the tokens in each."""

    records: Records
    bounds: list[int]
    tokens: list[int]

    @classmethod
    def of(cls, order: Order, strand: Strand, blocks: Iterable[tuple[BlockRef, pa.Table]]) -> "_Loaded":
        records, lengths = joined(blocks)
        rows, bounds = order.cut_strand(strand, lengths)
        return cls(records.take(rows), bounds.tolist(), np.add.reduceat(lengths[rows], bounds[:-1]).tolist())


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


class _Legs:
    """The strands that some lanes will need, in order. While one leg is used, a thread plans and loads the next."""

    def __init__(self, ahead: Planner, lanes: range, last_step: int, fetch: Fetch) -> None:
        self.ahead, self.lanes, self.last_step, self.fetch = ahead, lanes, last_step, fetch
        self._planned = _Held[None]()
        self._ready = deque[_Loaded]()
        self._thread = ThreadPoolExecutor(1, "feed")
        self._coming: Future[deque[_Loaded]] | None = None
        self._closed = False

    def take(self) -> _Loaded:
        if not self._ready:
            # The first step waits for the first leg, so that one is short.
            self._ready = self._coming.result() if self._coming else self._load(LEG_BLOCKS // 4, LEG_STEPS // 4)
            self._coming = self._thread.submit(self._load, LEG_BLOCKS, LEG_STEPS)
        return self._ready.popleft()

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown()

    def _plan(self, blocks: int, steps: int) -> list[tuple[Order, Strand]]:
        """The next leg, which is empty only at the end of the run."""
        leg: list[tuple[Order, Strand]] = []
        while self.ahead.position.step < self.last_step and blocks > 0 and (steps > 0 or not leg) and not self._closed:
            steps, known = steps - 1, len(leg)
            for source, part in self.ahead.next_step()[self.lanes.start : self.lanes.stop]:
                if part and part.strand:
                    self._planned.get(source, part, partial(leg.append, (self.ahead.orders[source], part.strand)))
            blocks -= sum(len(strand.blocks) for _, strand in leg[known:])
        return leg

    def _load(self, blocks: int, steps: int) -> deque[_Loaded]:
        leg, loaded = self._plan(blocks, steps), deque[_Loaded]()
        refs = [order.store.block(block) for order, strand in leg for block in strand.blocks]
        arriving = zip(refs, self.fetch(refs) if refs else (), strict=True)
        for order, strand in leg:
            if self._closed:
                return loaded
            loaded.append(_Loaded.of(order, strand, islice(arriving, len(strand.blocks))))
        next(arriving, None)  # lets the fetch end
        return loaded


class Feed:
    """Serves the deals of `lanes`, in the planner's order, from the planner's position on."""

    def __init__(self, planner: Planner, lanes: range, last_step: int, fetch: Fetch) -> None:
        self.orders = planner.orders
        self.held = _Held[_Loaded]()
        self.served = Counter[str]()
        """The `examples` and `tokens` served since it was last cleared."""
        self._legs = _Legs(planner.fork(), lanes, last_step, fetch)

    def records(self, deal: Deal) -> Records | None:
        source, part = deal
        if part is None or part.empty:
            return None
        if part.rows is None:
            strand = self.held.get(source, part, self._legs.take)
            records, tokens = strand.records.slice(*strand.bounds[part.turn : part.turn + 2]), strand.tokens[part.turn]
        else:
            whole, lengths = self.orders[source].whole
            records, tokens = whole.take(part.rows), int(lengths[part.rows].sum())
        self.served["examples"] += len(records)
        self.served["tokens"] += tokens
        return records

    def close(self) -> None:
        self._legs.close()
