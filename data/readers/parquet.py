"""Parquet files, in pieces of whole row groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from rayjobs import storage
from rayjobs.data.readers.base import Item, Piece
from rayjobs.data.readers.opening import check_expansion, room_for
from rayjobs.data.readers.text import PIECE_BYTES
from rayjobs.errors import UserError

BATCH_ROWS = 1024


@dataclass(frozen=True)
class RowGroups(Piece):
    """Part of a Parquet file. Its records are numbered from the start of the file, since it has no lines to count."""

    groups: tuple[int, ...] = ()
    before: int = 0


@contextmanager
def open_parquet(file: str) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with storage.open_file(file) as stream:
            yield pq.ParquetFile(stream)
    except (OSError, pa.ArrowException, ValueError, OverflowError) as error:
        raise UserError(f"cannot read {file} as Parquet: {error}") from None


def row_groups(file: str) -> Iterator[RowGroups]:
    with open_parquet(file) as parquet:
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    first = before = rows = size = 0
    for index, group in enumerate(groups):
        rows += group.num_rows
        size += group.total_byte_size
        if size >= PIECE_BYTES or index == len(groups) - 1:
            yield RowGroups(file, size, groups=tuple(range(first, index + 1)), before=before)
            first, before, size = index + 1, rows, 0


def read_rows(parquet: Any, piece: RowGroups, columns: list[str] | None) -> Iterator[Item]:
    stored = storage.info(piece.file).size
    groups = [parquet.metadata.row_group(index) for index in piece.groups]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    check_expansion(piece.file, max(piece.size, sum(chunk.num_values for chunk in chunks)), stored)
    # A value is stored once however many rows repeat it, so each row can be as large as its whole group.
    largest = max(1, *(group.total_byte_size for group in groups))
    rows = min(max(room_for(stored) // largest, 1), BATCH_ROWS)
    before, expanded = piece.before, 0
    for batch in parquet.iter_batches(rows, piece.groups, columns, use_threads=False):
        # Each batch of a category column carries all its categories, so only what its rows hold is counted.
        expanded += sum(
            (each.dictionary_decode() if pa.types.is_dictionary(each.type) else each).nbytes for each in batch.columns
        )
        check_expansion(piece.file, expanded, stored)
        yield from enumerate(batch.to_pylist(), before + 1)
        before += len(batch)
