"""A file's bytes, decompressed as its name says, within limits."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from rayjobs import storage
from rayjobs.errors import UserError

CODECS = {"gz": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2", "lz4": "lz4", "xz": "xz"}
MAX_EXPANSION = 250
FREE_BYTES = 16 << 20
"""What any file may expand to, however small."""
MAX_WHOLE_BYTES = 1 << 30


def codec_of(file: str) -> str | None:
    return CODECS.get(file.rpartition(".")[2].lower())


def plain_name(file: str) -> str:
    """The file's name in lower case, without a compression ending: what tells its format."""
    name = file.rpartition("/")[2].lower()
    return name.rpartition(".")[0] if codec_of(file) else name


def room_for(stored: int) -> int:
    """What this many stored bytes may not expand to."""
    return max(FREE_BYTES, MAX_EXPANSION * stored)


def check_expansion(file: str, expanded: int, stored: int) -> None:
    if expanded >= room_for(stored):
        raise UserError(
            f"{file}: a file is limited to expanding {MAX_EXPANSION} times. "
            "If you trust it, save it uncompressed (Parquet: as JSON Lines)."
        )


class _Limited(io.RawIOBase):
    def __init__(self, file: str, stored: pa.NativeFile, stream: pa.NativeFile | lzma.LZMAFile) -> None:
        self.file, self.stored, self.stream, self.expanded = file, stored, stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self.stream.readinto(buffer)
        self.expanded += count
        check_expansion(self.file, self.expanded, self.stored.tell())
        return count


@contextmanager
def open_bytes(file: str, start: int = 0) -> Iterator[io.BufferedReader]:
    """Only a plain file can be opened past its start. One that cannot be read to its end is the user's to mend."""
    try:
        with storage.open_file(file) as stored:
            stored.seek(start)
            if codec := codec_of(file):
                with lzma.open(stored) if codec == "xz" else pa.CompressedInputStream(stored, codec) as stream:
                    # This far ahead, a file that expands too much is refused before time goes into its records.
                    yield io.BufferedReader(_Limited(file, stored, stream), FREE_BYTES)
            else:
                yield io.BufferedReader(stored, 1 << 20)
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {file}: {error}") from None


def read_whole(file: str) -> bytes:
    """For formats that cannot be read in parts."""
    size = storage.info(file).size or 0
    content = io.BytesIO()
    with open_bytes(file) as stream:
        while max(size, content.tell()) <= MAX_WHOLE_BYTES:
            if not content.write(stream.read(1 << 20)):
                return content.getvalue()
    raise UserError(f"{file}: a file that is read whole is limited to {MAX_WHOLE_BYTES >> 30} GiB. Split it.")
