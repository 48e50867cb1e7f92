"""What a reader is: files in, raw records out, each with its line."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rayjobs import storage

Row = dict[str, Any]
"""A raw record."""


@dataclass(frozen=True)
class Skipped:
    """Stands for a record with nothing to learn from, such as a blank line. It is counted under its reason."""

    reason: str


@dataclass(frozen=True)
class Malformed:
    """Stands for a broken record. It stops the job, unless the source sets `skip_malformed`."""

    problem: str


Item = tuple[int, Row | Skipped | Malformed]
"""A record and its line, from 1 at the start of its piece. A format without lines numbers its records."""


@dataclass(frozen=True)
class Piece:
    """What one process reads at a time: a file, a range of its bytes, or files that belong together."""

    file: str
    """The file that messages name."""
    size: int
    """Roughly the bytes to read, for sharing out the work."""
    start: int = 0
    end: int | None = None
    others: tuple[str, ...] = ()
    """Files read along with `file`, such as the other side of a parallel corpus."""


class Reader(ABC):
    """Reads one split of one source. It must pickle, and read the same records in the same order every time."""

    def __init__(self, files: list[str]) -> None:
        self.files = files
        """Every file that the records depend on. A change in one prepares the source again."""

    def pieces(self) -> list[Piece]:
        """The parts that can be read apart from each other, in order. By default, whole files."""
        return [Piece(file, storage.info(file).size) for file in self.files]

    def size(self) -> int:
        """Roughly the bytes to read. Every command asks, so override it where `pieces` has to read the files."""
        return sum(piece.size for piece in self.pieces())

    @abstractmethod
    def read(self, piece: Piece) -> Iterator[Item]:
        """The records of one piece. A fault that spoils the whole file raises `UserError`."""
