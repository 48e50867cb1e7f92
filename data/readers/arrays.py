"""NumPy's `.npy` arrays. Nothing is ever unpickled."""

from collections.abc import Iterator, Mapping
from tokenize import TokenError

import numpy as np

from rayjobs import storage
from rayjobs.data.readers.base import Item, Piece, Reader
from rayjobs.data.readers.opening import open_bytes, plain_name
from rayjobs.errors import UserError


def is_array(file: str) -> bool:
    return plain_name(file).endswith(".npy")


def read_array(file: str) -> np.ndarray:
    """A whole array of real numbers, with at least one axis."""
    try:
        with open_bytes(file) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
            if stream.read(1):
                raise UserError(f"{file} goes on after its first array. Join the arrays, and call numpy.save once.")
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError, TokenError) as error:
        raise UserError(
            f"cannot read {file}: {str(error).rstrip('.'):.200}. Save one array of numbers with numpy.save."
        ) from None
    # An empty axis lets a file of no size claim any number of records.
    if array.dtype.kind not in "biuf" or not array.ndim or 0 in array.shape[1:]:
        raise UserError(f"{file} holds {array.dtype} in the shape {list(array.shape)}. Save an array of numbers.")
    # Arrow and torch take neither the other byte order nor long doubles.
    return array.astype(f"{array.dtype.kind}{min(array.itemsize, 8)}", copy=False)


class Arrays(Reader):
    """One record per index of the first axis, as `{field: array}`. Each field has a list of files, paired in order."""

    def __init__(self, fields: Mapping[str, list[str]]) -> None:
        super().__init__([file for files in fields.values() for file in files])
        self.fields = dict(fields)
        if len({len(files) for files in fields.values()}) > 1:
            counts = "; ".join(f"{name} has {len(files)} ({files[0]}, ...)" for name, files in fields.items())
            raise UserError(f"arrays are paired in order, so each side needs as many files: {counts}.")

    def pieces(self) -> list[Piece]:
        return [
            Piece(files[0], sum(storage.info(file).size for file in files), others=files[1:])
            for files in zip(*self.fields.values(), strict=True)
        ]

    def read(self, piece: Piece) -> Iterator[Item]:
        first = read_array(piece.file)
        others = [read_array(file) for file in piece.others]
        for file, other in zip(piece.others, others, strict=True):
            if len(other) != len(first):
                raise UserError(
                    f"{piece.file} has {len(first)} records, but {file} has {len(other)}. They must pair up."
                )
        for number, values in enumerate(zip(first, *others, strict=True), 1):
            yield number, dict(zip(self.fields, values, strict=True))
