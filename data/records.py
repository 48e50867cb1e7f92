"""Encoded records, held as Arrow columns and read out as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Encoded = Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""One dict per record, or one column per name.

A value is a number, a string, a list (nested, of any length) or a NumPy array. Arrays of two or more dimensions must
have one shape in all records. A column is a list of values, an array with one row per record, or a `ragged` column.
"""


def ragged(values: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """A column of lists, from all their values end to end and each one's length."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), values)


def pad(values: np.ndarray, lengths: np.ndarray, fill: float = 0) -> np.ndarray:
    """Lay end-to-end values out as [records, longest]."""
    padded = np.full((len(lengths), lengths.max(initial=0)), fill, dtype=values.dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _column(values: Any) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, list) and values and np.ndim(values[0] if isinstance(values[0], np.ndarray) else 0) > 1:
        values = np.stack(values)
    if isinstance(values, np.ndarray) and values.ndim > 1 and len(values):
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
    return pa.array(values if len(values) else [])


def _widened(values: np.ndarray) -> np.ndarray:
    """A writable copy in the types that torch computes with."""
    return values.astype({"i": np.int64, "u": np.int64, "f": np.float32}.get(values.dtype.kind, values.dtype))


class Records:
    """Some records of one source. Whole numbers come out as int64 and others as float32, ready for torch."""

    def __init__(self, table: pa.Table, numbers: np.ndarray | None = None) -> None:
        self.table = table
        self.numbers = np.arange(table.num_rows) if numbers is None else numbers
        """Each record's number in its source and split, from 0, in the order of the files."""

    @classmethod
    def of(cls, encoded: Encoded) -> "Records":
        """Records from what `Task.encode` returns."""
        if not isinstance(encoded, Mapping):
            encoded = {name: [record[name] for record in encoded] for name in (encoded[0] if encoded else ())}
        return cls(pa.table({name: _column(values) for name, values in encoded.items()}))

    @classmethod
    def concat(cls, parts: Sequence["Records"]) -> "Records":
        table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
        return cls(table.combine_chunks(), np.concatenate([part.numbers for part in parts]))

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray) -> "Records":
        return Records(self.table.take(rows) if self.table.num_columns else self.table, self.numbers[rows])

    def slice(self, start: int, stop: int) -> "Records":
        """Consecutive records, without a copy."""
        return Records(self.table.slice(start, stop - start), self.numbers[start:stop])

    def column(self, name: str) -> pa.Array:
        column = self.table.column(name)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def array(self, name: str) -> np.ndarray:
        """A column of numbers, or of arrays of one shape, as [records, ...]."""
        column = self.column(name)
        if isinstance(column, pa.FixedShapeTensorArray):
            return _widened(column.to_numpy_ndarray())
        return _widened(column.to_numpy(zero_copy_only=False))

    def lengths(self, name: str) -> np.ndarray:
        """The length of each list in a column."""
        return _widened(pc.list_value_length(self.column(name)).to_numpy())

    def flat(self, name: str) -> np.ndarray:
        """A column's lists end to end."""
        return _widened(self.column(name).flatten().to_numpy(zero_copy_only=False))

    def padded(self, name: str, fill: float = 0) -> np.ndarray:
        """A column's lists as [records, longest]."""
        return pad(self.flat(name), self.lengths(name), fill)

    def values(self, name: str) -> list[Any]:
        """A column as Python values: for text and nested lists."""
        return list(self.table[name].to_pylist())
