"""Pairs of texts, as `{"src": ..., "tgt": ...}`, from line-aligned files or from tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from rayjobs.data.files import Files
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Skipped
from rayjobs.data.readers.opening import codec_of
from rayjobs.data.readers.tables import Table, TableSource
from rayjobs.data.readers.text import PIECE_BYTES, TextLines, raw_lines
from rayjobs.data.sources import Split
from rayjobs.errors import UserError

SIDES = ("src", "tgt")
STRIDE = 64
"""Pieces start at a multiple of this many lines."""


class PairSource(TableSource):
    """A parallel corpus: `{src: FILES, tgt: FILES}`, or tables with those two columns."""

    FIELDS = SIDES


def pair_reader(files: Files, source: PairSource, split: Split) -> Reader:
    """The reader for a split. Prediction needs only sources: a table's `src`, or plain lines, blank ones too."""
    if files.has_sides:
        sources, targets = files.by_side(*SIDES)
        return LinePairs(sources, targets, files.key)
    plain = [file for file in files.all() if source.format_of(file) is None]
    if split == "predict":
        return TextLines(files.all(), keep_blank=True) if plain else Table(files.all(), source, ["src"], text=SIDES)
    if plain:
        raise UserError(
            f"{files.key}: {plain[0]} is not named like a table. Write line-aligned files as "
            f"{{src: FILES, tgt: FILES}}, or set sources.{source.name}.format to tsv, csv, jsonl or parquet."
        )
    return Table(files.all(), source, SIDES, text=SIDES)


@dataclass(frozen=True)
class AlignedPiece(Piece):
    """A range of the source file, with the range of the target file that holds the same lines."""

    other_start: int = 0
    other_end: int | None = None


@dataclass
class _Outline:
    ends: list[int]
    """The byte at which every `STRIDE`th line ends."""
    lines: int = 0
    last_text: int = 0
    """The last line that is not blank."""
    size: int = 0


def _outline(file: str) -> _Outline:
    outline, size, number = _Outline([]), 0, 0
    for number, line in enumerate(raw_lines(Piece(file, 0)), 1):
        size += len(line)
        if not number % STRIDE and line.endswith(b"\n"):
            outline.ends.append(size)
        if line.strip():
            outline.last_text = number
    outline.lines, outline.size = number, size
    return outline


class LinePairs(Reader):
    """Line n of each source file goes with line n of the target file in the same place of its list."""

    def __init__(self, sources: list[str], targets: list[str], key: str = "the corpus") -> None:
        if len(sources) != len(targets):
            raise UserError(
                f"{key}: src has {len(sources)} files and tgt has {len(targets)}. "
                "Give each source file one target file, in the same order."
            )
        super().__init__([*sources, *targets])
        self.pairs = list(zip(sources, targets, strict=True))

    def pieces(self) -> list[Piece]:
        """Every pair of files is counted first, so that a `limit` or a preview cannot hide a mismatch."""
        return [piece for source, target in self.pairs for piece in self._pieces(source, target)]

    def _pieces(self, source: str, target: str) -> Iterator[Piece]:
        left, right = _outline(source), _outline(target)
        # Blank lines past the end of the other file shift nothing.
        if max(left.last_text, right.last_text) > min(left.lines, right.lines):
            for file in (source, target):
                for number, item in TextLines([file]).read(Piece(file, 0)):
                    if isinstance(item, Malformed):  # a wrong encoding explains a wrong count
                        raise UserError(f"{file}:{number}: {item.problem}.")
            raise UserError(
                f"{source} has {left.lines} lines but {target} has {right.lines}. "
                "Line n of one must go with line n of the other: mend the files, or check how they are paired."
            )
        start = other_start = 0
        if not codec_of(source) and not codec_of(target):
            for end, other_end in zip(left.ends, right.ends, strict=False):
                if end - start >= PIECE_BYTES // 2:
                    size = end - start + other_end - other_start
                    yield AlignedPiece(source, size, start, end, (target,), other_start, other_end)
                    start, other_start = end, other_end
        yield AlignedPiece(source, left.size - start + right.size - other_start, start, None, (target,), other_start)

    def read(self, piece: Piece) -> Iterator[Item]:
        assert isinstance(piece, AlignedPiece)
        other = Piece(piece.others[0], 0, piece.other_start, piece.other_end)
        lines = TextLines(self.files)
        both = zip_longest(lines.read(piece), lines.read(other), fillvalue=(0, Skipped("blank line")))
        for number, ((_, source), (_, target)) in enumerate(both, 1):
            if isinstance(source, Malformed):
                yield number, source
            elif isinstance(target, Malformed):
                yield number, Malformed(f"on the same line of {other.file}, {target.problem}")
            elif isinstance(source, Skipped) or isinstance(target, Skipped):
                yield number, Skipped("blank source" if isinstance(source, Skipped) else "blank target")
            else:
                yield number, {"src": source["text"], "tgt": target["text"]}
