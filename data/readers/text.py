"""Lines of UTF-8 text, plain or compressed. Every line-based format reads through `read_lines`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from rayjobs import storage
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Skipped
from rayjobs.errors import UserError

COMPRESSED = (".gz", ".zst", ".bz2", ".lz4")
PIECE_BYTES = 16 << 20
MAX_LINE_BYTES = 64 << 20


def plain_name(file: str) -> str:
    """The file's name in lower case, without a compression ending: what tells its format."""
    name = file.rsplit("/", 1)[-1].lower()
    return name.rsplit(".", 1)[0] if name.endswith(COMPRESSED) else name


@contextmanager
def open_bytes(file: str, start: int = 0) -> Iterator[io.BufferedReader]:
    """A file's bytes, decompressed. One that cannot be read to its end is the user's to mend."""
    try:
        with storage.open_file(file) if start else storage.open_stream(file) as stream:
            if start:
                stream.seek(start)
            yield io.BufferedReader(stream, 1 << 20)
    except (OSError, pa.ArrowInvalid) as error:
        raise UserError(f"cannot read {file}: {error}") from None


def line_pieces(files: list[str]) -> list[Piece]:
    """Large plain files cut into byte ranges, and other files whole."""
    pieces = []
    for file in files:
        size = storage.info(file).size
        if file.endswith(COMPRESSED) or size <= PIECE_BYTES:
            pieces.append(Piece(file, size * 3 if file.endswith(COMPRESSED) else size))
        else:
            starts = range(0, size, PIECE_BYTES)
            pieces += [Piece(file, min(PIECE_BYTES, size - start), start, start + PIECE_BYTES) for start in starts]
    return pieces


def read_lines(piece: Piece) -> Iterator[tuple[int, str | Malformed]]:
    """The lines that start within a piece, numbered from 1, without their ends or a byte-order mark.

    Only LF and CRLF end a line: splitting at U+2028 or a form feed would misalign a parallel corpus.
    """
    position = max(piece.start - 1, 0)
    with open_bytes(piece.file, position) as stream:
        if piece.start:
            position += len(stream.readline(MAX_LINE_BYTES))
        number = 0
        while (piece.end is None or position < piece.end) and (raw := stream.readline(MAX_LINE_BYTES)):
            number += 1
            if len(raw) == MAX_LINE_BYTES:
                raise UserError(f"{where(piece, number)}: a line is limited to {MAX_LINE_BYTES >> 20} MiB. Split it.")
            if b"\r" in raw and not position and not raw.endswith(b"\n") and b"\r" in raw.rstrip(b"\r"):
                raise UserError(f"{piece.file}: its lines end in CR alone. Save it with LF or CRLF line ends.")
            position += len(raw)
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
