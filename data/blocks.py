"""Raw records in blocks, and the count of whatever was skipped or cut on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rayjobs.data.readers.base import Item, Malformed, Piece, Row, Skipped
from rayjobs.data.readers.text import where
from rayjobs.data.sources import Source, Split
from rayjobs.errors import UserError

BLOCK_ROWS = 8192
BLOCK_BYTES = 4 << 20
EXAMPLES = 5

SourceT = TypeVar("SourceT", bound=Source)


@dataclass
class Notes:
    """How many records were skipped or cut for each reason, and where the first few are."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], list[tuple[Piece, int, str]]] = field(default_factory=dict)

    def add(self, kind: str, reason: str, piece: Piece, line: int, detail: str = "") -> None:
        self.counts[kind, reason] += 1
        if self.counts[kind, reason] <= EXAMPLES:
            self.examples.setdefault((kind, reason), []).append((piece, line, detail))

    def merge(self, other: "Notes") -> None:
        self.counts.update(other.counts)
        for key, examples in other.examples.items():
            self.examples[key] = (self.examples.get(key, []) + examples)[:EXAMPLES]


@dataclass
class Block(Generic[SourceT]):
    """Consecutive raw records of one file."""

    source: SourceT
    split: Split
    rows: list[Row]
    lines: list[int] = field(default_factory=list)
    piece: Piece = field(default_factory=lambda: Piece("records", 0))
    notes: Notes = field(default_factory=Notes)
    size: int = 0
    """The characters of its strings and the bytes of its arrays."""

    def __post_init__(self) -> None:
        self.lines = self.lines or list(range(1, len(self.rows) + 1))

    def skip(self, row: int, reason: str, detail: str = "") -> None:
        """Count `rows[row]` as left out. Records are counted per `reason`, which names the setting behind it, if any.

        `detail`, such as an id, is shown beside the line of the first few.
        """
        self.notes.add("skipped", reason, self.piece, self.lines[row], detail)

    def cut(self, row: int, reason: str, detail: str = "") -> None:
        """Count `rows[row]` as kept but shortened."""
        self.notes.add("cut", reason, self.piece, self.lines[row], detail)

    def malformed(self, row: int, problem: str) -> None:
        """Stop at `rows[row]`, or count it as skipped where the source allows that."""
        _malformed(self.source, self.notes, self.piece, self.lines[row], problem)


def _malformed(source: Source, notes: Notes, piece: Piece, line: int, problem: str) -> None:
    if not source.skip_malformed:
        remedy = f"Mend it, or set sources.{source.name}.skip_malformed=true to count it and go on."
        raise UserError(f"{where(piece, line)}: {problem.rstrip('.')}. {remedy}")
    notes.add("skipped", "malformed", piece, line, problem)


def good_rows(items: Iterable[Item], piece: Piece, source: Source, notes: Notes) -> Iterator[tuple[int, Row]]:
    """The records among a reader's items. The rest go to `notes`."""
    for line, item in items:
        if isinstance(item, Skipped):
            notes.add("skipped", item.reason, piece, line)
        elif isinstance(item, Malformed):
            _malformed(source, notes, piece, line, item.problem)
        else:
            yield line, item


def in_blocks(
    rows: Iterable[tuple[int, Row]],
    piece: Piece,
    source: SourceT,
    split: Split,
    notes: Notes,
    most_bytes: float = BLOCK_BYTES,
) -> Iterator[Block[SourceT]]:
    block = Block(source, split, [], [], piece, notes)
    for line, row in rows:
        block.rows.append(row)
        block.lines.append(line)
        for value in row.values():
            block.size += len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)
        if len(block.rows) == BLOCK_ROWS or block.size >= most_bytes:
            yield block
            block = Block(source, split, [], [], piece, notes)
    if block.rows:
        yield block
