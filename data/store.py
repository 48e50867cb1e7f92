"""Prepared records: Arrow shards of small blocks, and the manifest that lists them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayjobs import storage
from rayjobs.data.randomness import key_of, permutation
from rayjobs.data.records import Records, is_list

SHARD_BYTES = 32 << 20
NUMBER, LENGTH = "#number", "#length"
MANIFEST = "manifest.json"
SHARDS_SAMPLED = 64


@dataclass(frozen=True)
class Shard:
    file: str
    records: int
    tokens: int
    block_records: int
    bytes: int
    digest: str
    """Of the records' values, whichever version of Arrow wrote them."""
    lengths: Sequence[Sequence[int]] = field(compare=False)
    """A histogram of the records' lengths, eight bins to a doubling: each bin's mean, and then each bin's count."""


@dataclass(frozen=True)
class BlockRef:
    """Where one block is: all that a process needs to fetch it."""

    path: str
    index: int
    first_number: int

    def read(self) -> pa.Table:
        with storage.open_file(self.path) as file:
            return pa.Table.from_batches([pa.ipc.open_file(file).get_batch(self.index)])

    def records(self, table: pa.Table) -> Records:
        return Records(table.drop_columns([LENGTH, NUMBER]), table[NUMBER].to_numpy() + self.first_number)


@dataclass(frozen=True)
class Store:
    """One split of one source. With no shards it stands for a map-style Dataset, whose records are only numbers."""

    folder: str
    records: int
    shards: tuple[Shard, ...] = ()
    notes: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """What was skipped or cut: `kind`, `reason`, `count` and the places of the first few."""
    sample: str = ""
    """For a Dataset: the digest of some of its items."""

    @classmethod
    def open(cls, folder: str) -> "Store | None":
        """The store published in a folder, unless it is missing or has lost a shard."""
        try:
            manifest = storage.read_json(f"{folder}/{MANIFEST}")
        except (FileNotFoundError, ValueError):
            return None
        shards = tuple(Shard(**shard) for shard in manifest["shards"])
        return cls(folder, manifest["records"], shards, tuple(manifest["notes"])) if intact(folder, shards) else None

    def publish(self) -> None:
        shards = [asdict(shard) for shard in self.shards]
        storage.write_json(
            f"{self.folder}/{MANIFEST}", {"records": self.records, "shards": shards, "notes": self.notes}
        )

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards) if self.shards else self.records

    @property
    def fingerprint(self) -> str:
        parts = [str(self.records), *(each.digest for each in self.shards)]
        return self.sample or hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def noted(self, kind: str) -> int:
        return sum(note["count"] for note in self.notes if note["kind"] == kind)

    @cached_property
    def _starts(self) -> np.ndarray:
        """The first block and the first record of each shard, then the totals: [shards + 1, 2]."""
        sizes = [(-(-shard.records // shard.block_records), shard.records) for shard in self.shards]
        return np.cumsum([(0, 0), *sizes], axis=0)

    @property
    def blocks(self) -> int:
        return int(self._starts[-1, 0])

    def sizes(self, blocks: np.ndarray) -> tuple[int, float]:
        """The records in some blocks, and their tokens going by each shard's mean."""
        records, tokens = 0, 0.0
        for block, at in zip(
            blocks.tolist(), np.searchsorted(self._starts[:, 0], blocks, side="right") - 1, strict=True
        ):
            shard = self.shards[at]
            count = min(shard.block_records, shard.records - (block - int(self._starts[at, 0])) * shard.block_records)
            records, tokens = records + count, tokens + count * shard.tokens / shard.records
        return records, tokens

    def likely_lengths(self, count: int) -> np.ndarray:
        """Lengths that are distributed about as the records' are, from the manifest alone."""
        some = self.shards[:: -(-len(self.shards) // SHARDS_SAMPLED)]
        lengths, counts = np.hstack([shard.lengths for shard in some])
        order = np.argsort(lengths, kind="stable")
        ranks = (np.arange(count) + 0.5) * counts.sum() / count
        return lengths[order][np.searchsorted(counts[order].cumsum(), ranks)]

    def block(self, number: int) -> BlockRef:
        shard = int(np.searchsorted(self._starts[:, 0], number, side="right")) - 1
        first_block, first_record = self._starts[shard].tolist()
        return BlockRef(f"{self.folder}/{self.shards[shard].file}", number - first_block, first_record)


def intact(folder: str, shards: Iterable[Shard]) -> bool:
    return all(storage.info(f"{folder}/{shard.file}").size == shard.bytes for shard in shards)


def joined(parts: Iterable[tuple[BlockRef, pa.Table]]) -> tuple[Records, np.ndarray]:
    """Some blocks' records and their lengths."""
    parts = list(parts)
    lengths = np.concatenate([table[LENGTH].to_numpy() for _, table in parts])
    return Records.concat([ref.records(table) for ref, table in parts]), lengths


def in_file_order(parts: Iterable[tuple[BlockRef, pa.Table]]) -> tuple[Records, np.ndarray]:
    """The same, by number."""
    records, lengths = joined(parts)
    order = np.argsort(records.numbers)
    return records.take(order), lengths[order]


@lru_cache(maxsize=12)
def load_whole(store: Store) -> tuple[Records, np.ndarray]:
    """All of a store's records and their lengths. They stay in memory for the next pass and the next trial."""
    if not store.shards:
        return Records(pa.table({}), np.arange(store.records)), np.ones(store.records, np.int64)
    refs = [store.block(first) for first in store._starts[:-1, 0].tolist()]
    return in_file_order((ref, pa.ipc.open_file(storage.read(ref.path)).read_all()) for ref in refs)


def write_shards(
    parts: Iterable[tuple[Records, np.ndarray]], folder: str, name: str, block_bytes: int
) -> Iterator[Shard]:
    """Write records, given with their lengths, as they come, so that memory does not grow with the input."""
    held: list[tuple[Records, np.ndarray]] = []
    size = written = 0
    for part in parts:
        held.append(part)
        size += part[0].table.nbytes
        if size >= SHARD_BYTES:
            yield _write_shard(held, folder, f"{name}-{written:04d}.arrow", block_bytes)
            held, size, written = [], 0, written + 1
    if held:
        yield _write_shard(held, folder, f"{name}-{written:04d}.arrow", block_bytes)


def _write_shard(parts: list[tuple[Records, np.ndarray]], folder: str, file: str, block_bytes: int) -> Shard:
    table = Records.concat([records for records, _ in parts]).table
    lengths = np.concatenate([lengths for _, lengths in parts]).astype(np.int64)
    table = table.add_column(0, LENGTH, pa.array(lengths)).append_column(NUMBER, pa.array(np.arange(len(lengths))))
    digest = hashlib.sha256()
    for column in table.columns:
        _digest(column.combine_chunks(), digest)
    block_records = max(block_bytes * len(lengths) // table.nbytes, 1)
    # Scattered once, so that each block is a sample of the whole shard and a pass only needs to permute blocks.
    table = table.take(permutation(key_of("scatter", file), len(lengths)))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=block_records)
    content = sink.getvalue()
    storage.write(f"{folder}/{file}", content, durable=True)
    size = content.size
    return Shard(file, len(lengths), int(lengths.sum()), block_records, size, digest.hexdigest(), _histogram(lengths))


def _histogram(lengths: np.ndarray) -> list[list[int]]:
    fraction, exponent = np.frexp(lengths)  # exact on every machine, which a logarithm is not
    bins = exponent * 8 + (fraction * 16).astype(int)
    counts, totals = np.bincount(bins), np.bincount(bins, lengths)
    means = totals[counts > 0] / counts[counts > 0]
    return [means.round().astype(int).tolist(), counts[counts > 0].tolist()]


def _digest(column: pa.Array, digest: Any) -> None:
    if isinstance(column, pa.FixedShapeTensorArray):
        _digest(column.storage.flatten(), digest)
    elif is_list(column.type):
        _digest(pc.list_value_length(column).cast(pa.int64()), digest)
        _digest(column.flatten(), digest)
    elif pa.types.is_primitive(column.type):
        digest.update(column.to_numpy(zero_copy_only=False).tobytes())
    else:
        digest.update(repr(column.to_pylist()).encode())
