"""TSV and CSV: finding the header, and splitting the lines below it into cells."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rayjobs.data.readers.base import Item, Malformed, Piece, Skipped
from rayjobs.data.readers.text import MAX_RECORD_BYTES, read_lines
from rayjobs.errors import UserError, suggest

HEADER_WITHIN = 20
"""The lines in which a header is looked for, below a title or notes."""
MAX_HEADER_CHARACTERS = 1 << 20
MAX_ROW_LINES = 1_000_000

# Each is (separator, whether quotes enclose cells). Text is full of stray quotes, so a TSV takes them as written
# unless its own header is quoted.
DIALECTS = {"tsv": [("\t", False), ("\t", True)], "csv": [(",", True), (";", True), ("\t", True), ("|", True)]}

Line = tuple[int, str | Malformed]
Cells = tuple[int, list[str] | Malformed]

_ENCLOSED = re.compile(r'"[^"]*+(?:""[^"]*+)++"')


def fold(name: str) -> str:
    """A column's name as it is compared. `numpy.savetxt` puts a # before the first."""
    return re.sub(r"^#|[\s_.-]", "", unicodedata.normalize("NFKC", name).casefold())


def nearest(column: str, names: Iterable[str]) -> str:
    """A short hint, however wide the table."""
    return suggest(column[:40], [name[:40] for name in islice(names, 100)])


@dataclass(frozen=True)
class Layout:
    separator: str
    quoted: bool
    names: list[str]
    line: int
    """The header's line, or 0 where the file has none."""
    spaced: bool = False
    """Whether a space follows each separator. Otherwise one belongs to its cell, where an answer's offset counts it."""


def _trimmed(cells: list[str], keep: int = 0) -> list[str]:
    """Without the empty cells that spreadsheets add on the right."""
    while len(cells) > keep and not cells[-1].strip():
        cells.pop()
    return cells


def _csv(lines: Iterable[str], separator: str, *, strict: bool, spaced: bool) -> Iterator[list[str]]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=spaced)


def _as_header(number: int, line: str, separator: str, quoted: bool) -> Layout:
    try:
        cells = next(_csv([line], separator, strict=False, spaced=True)) if quoted else line.split(separator)
    except csv.Error:
        cells = []
    names = _trimmed([cell.strip() for cell in cells])
    return Layout(separator, quoted, names, number, 0 < len(names) - 1 <= line.count(f"{separator} "))


def _first_lines(file: str) -> Iterator[Line]:
    for number, line in islice(read_lines(Piece(file, 0)), HEADER_WITHIN):
        yield number, line[:MAX_HEADER_CHARACTERS] if isinstance(line, str) else line


def named_layout(file: str, kind: str, names: Sequence[str]) -> Layout:
    """For a file without a header: the dialect in which most of the first lines have a cell for each name."""
    lines = [line for _, line in _first_lines(file) if isinstance(line, str)]
    fitting = {
        dialect: [row for line in lines if len((row := _as_header(0, line, *dialect)).names) == len(names)]
        for dialect in DIALECTS[kind]
    }
    dialect = max(fitting, key=lambda dialect: len(fitting[dialect]))
    return Layout(*dialect, list(names), 0, {row.spaced for row in fitting[dialect]} == {True})


def find_layout(file: str, kind: str, needed: Collection[str], key: str) -> Layout | None:
    """The header is the first line that has the `needed` columns. None stands for an empty file."""
    closest, missing = None, list(needed)
    for number, line in _first_lines(file):
        if isinstance(line, Malformed):
            if closest is None:
                raise UserError(f"{file}:{number}: {line.problem}.")
            continue
        layouts = [_as_header(number, line, *dialect) for dialect in DIALECTS[kind]]
        if not all(layout.names for layout in layouts):
            continue
        if len(line) == MAX_HEADER_CHARACTERS:
            raise UserError(
                f"{file}:{number}: a header is limited to {len(line):,} characters. If there is none, set {key}.names."
            )
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            folded = set(map(fold, set(layout.names)))
            absent = [name for name in needed if fold(name) not in folded]
            if not absent:
                return layout
            if closest is None or len(absent) < len(missing):
                closest, missing = layout, absent
    if closest is None:
        if any(isinstance(line, Malformed) or line.strip(' \t,;|"') for _, line in read_lines(Piece(file, 0))):
            raise UserError(f"{file} has no header in its first {HEADER_WITHIN} lines. Remove the lines above it.")
        return None
    hint = nearest(missing[0], closest.names)
    if len(closest.names) == 1 and kind == "tsv" and any(mark in closest.names[0] for mark in ",;"):
        hint = f"It has no tabs; if it is a CSV file, set {key}.format=csv."
    raise UserError(
        f"{file}:{closest.line}: the header has no column '{missing[0]}'. {hint} "
        f"{key}.columns says which column holds a field, and {key}.names stands in for a missing header."
    )


def _plain_rows(lines: Iterator[Line], separator: str) -> Iterator[Cells]:
    """Quotes are text, except in a cell that they enclose with its own quotes doubled, as pandas and Excel write."""
    for number, line in lines:
        if isinstance(line, Malformed):
            yield number, line
        elif '""' in line:
            cells = line.split(separator)
            yield number, [cell[1:-1].replace('""', '"') if _ENCLOSED.fullmatch(cell) else cell for cell in cells]
        else:
            yield number, line.split(separator)


def _quoted_rows(lines: Iterator[Line], layout: Layout) -> Iterator[Cells]:
    """Rows that may span lines. After a broken one, reading goes on at its second line, so no row is swallowed."""
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while line := again.popleft() if again else next(lines, None):
            text = "?\n" if isinstance(line[1], Malformed) else line[1] + "\n"
            size = len(text) + (size if taken else 0)
            taken.append(line)
            if size > MAX_RECORD_BYTES or len(taken) > MAX_ROW_LINES:
                raise csv.Error(f"a row is limited to {MAX_RECORD_BYTES >> 20} MiB and {MAX_ROW_LINES:,} lines")
            yield text
            if taken and again:  # were these to span lines again, each could run to the end of the file
                return

    while True:
        try:
            for cells in _csv(feed(), layout.separator, strict=True, spaced=layout.spaced):
                broken = [(number, line) for number, line in taken if isinstance(line, Malformed)]
                yield broken[0] if broken else (taken[0][0], cells)
                taken.clear()
            return
        except csv.Error as error:
            problem = f"its quotes do not pair up ({error}); a quote within quotes is written twice"
            if "new-line" in str(error):
                problem = "it holds a CR outside quotes"
            yield taken[0][0], Malformed(problem)
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def read_delimited(piece: Piece, layout: Layout) -> Iterator[Item]:
    """Each row's cells by the names in the header."""
    lines = read_lines(piece)
    for number, _ in islice(lines, 0 if piece.start else layout.line):
        if number < layout.line:
            yield number, Skipped("line above the header")
    width, header = len(layout.names), [name.casefold() for name in layout.names]
    expected = f"{width} ({', '.join(layout.names):.200})"
    for number, cells in _quoted_rows(lines, layout) if layout.quoted else _plain_rows(lines, layout.separator):
        if isinstance(cells, Malformed):
            yield number, cells
        elif not any(map(str.strip, cells)):
            yield number, Skipped("blank line")
        elif len(cells) != width and len(_trimmed(cells, width)) != width:
            opened = not layout.quoted and any(cell.startswith('"') != cell.endswith('"') for cell in cells)
            hint = "; if quotes enclose its cells, set the source's format to csv" if opened else ""
            yield number, Malformed(f"it has {len(cells)} fields, not {expected}{hint}")
        elif width > 1 and cells[-1].strip().casefold() == header[-1] and [*map(fold, cells)] == [*map(fold, header)]:
            yield number, Skipped("repeated header")
        else:
            yield number, dict(zip(layout.names, cells, strict=True))
