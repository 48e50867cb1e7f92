"""Lines of UTF-8 text, plain or compressed. Every line-based format reads through `read_lines`."""

import io
from collections.abc import Iterator
from itertools import chain

from rayjobs import storage
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Skipped
from rayjobs.data.readers.opening import codec_of, open_bytes
from rayjobs.errors import UserError

PIECE_BYTES = 16 << 20
MAX_RECORD_BYTES = 64 << 20

# With `skip_malformed`, parts of such a file would pass for lines.
_NOT_TEXT: dict[bytes | tuple[bytes, ...], str] = {
    (b"\xff\xfe", b"\xfe\xff"): "it is UTF-16; save the file as UTF-8",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"): "it is compressed; end its name in .gz, .zst or .xz, as fits",
    b"PK\x03\x04": "it is a zip archive or a workbook; unpack it, or save it as CSV",
    b"PAR1\x15": "it is Parquet; end its name in .parquet",
    b"version https://git-lfs.": "it is a Git LFS pointer; fetch the data with `git lfs pull`",
}


def line_pieces(files: list[str]) -> list[Piece]:
    """Large plain files cut into byte ranges, and other files whole."""
    pieces = []
    for file in files:
        size = storage.info(file).size
        if codec_of(file) or size <= PIECE_BYTES:
            pieces.append(Piece(file, size * 3 if codec_of(file) else size))
        else:
            starts = range(0, size, PIECE_BYTES)
            pieces += [Piece(file, min(PIECE_BYTES, size - start), start, start + PIECE_BYTES) for start in starts]
    return pieces


def _batches(piece: Piece) -> Iterator[list[bytes]]:
    position, number = max(piece.start - 1, 0), 0
    with open_bytes(piece.file, position) as stream:
        if piece.start:
            position += len(stream.readline(MAX_RECORD_BYTES))
        while piece.end is None or position < piece.end:
            chunk = stream.read(min(1 << 16, piece.end - position) if piece.end else 1 << 16)
            if not chunk:
                return
            if not chunk.endswith(b"\n"):
                chunk += stream.readline(MAX_RECORD_BYTES)
            for starts, problem in () if position else _NOT_TEXT.items():
                if chunk.startswith(starts):
                    raise UserError(f"{piece.file}:1: {problem}.")
            lines = io.BytesIO(chunk).readlines()
            number += len(lines)
            if len(lines[-1]) >= MAX_RECORD_BYTES:
                raise UserError(
                    f"{where(piece, number)}: a line is limited to {MAX_RECORD_BYTES >> 20} MiB. Split it with LF."
                )
            only_cr = not position and len(lines) == 1 and b"\r" in chunk and not stream.peek(1)
            yield chunk.splitlines() if only_cr else lines
            position += len(chunk)


def raw_lines(piece: Piece) -> Iterator[bytes]:
    """The lines that start within a piece, with the LF that ends them.

    CR ends a line only in a file that has no LF before its last byte, and nothing else does: splitting at a stray CR,
    U+2028 or a form feed would misalign a parallel corpus.
    """
    return chain.from_iterable(_batches(piece))


def read_lines(piece: Piece) -> Iterator[tuple[int, str | Malformed]]:
    """A piece's lines, numbered from 1, without their ends or a byte-order mark."""
    for number, raw in enumerate(raw_lines(piece), 1):
        try:
            # Files joined end to end keep their marks, so one may start any line.
            yield number, raw.decode().rstrip("\r\n").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            yield number, Malformed(f"byte {raw[error.start]:#04x} is not UTF-8; save the file as UTF-8")


def where(piece: Piece, line: int) -> str:
    """`file:line` for a line of a piece. It counts the lines before the piece, so it is for messages only."""
    if piece.start:
        line += 1
        with open_bytes(piece.file) as stream:
            for at in range(0, piece.start - 1, 1 << 20):
                line += stream.read(min(1 << 20, piece.start - 1 - at)).count(b"\n")
    return f"{piece.file}:{line}"


class LineReader(Reader):
    """For formats with one record per line, whose large files can be read in parts."""

    def pieces(self) -> list[Piece]:
        return line_pieces(self.files)


class TextLines(LineReader):
    """One record per line, as `{"text": line}`."""

    def __init__(self, files: list[str], *, keep_blank: bool = False) -> None:
        super().__init__(files)
        self.keep_blank = keep_blank

    def read(self, piece: Piece) -> Iterator[Item]:
        for number, line in read_lines(piece):
            if isinstance(line, Malformed):
                yield number, line
            elif "\0" in line:
                yield number, Malformed("it holds a NUL byte, so it is not UTF-8 text; save the file as UTF-8")
            elif self.keep_blank or (line and not line.isspace()):
                yield number, {"text": line}
            else:
                yield number, Skipped("blank line")
