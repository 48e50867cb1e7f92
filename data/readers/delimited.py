"""TSV and CSV: finding the header, and splitting the lines below it into cells."""

import csv
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from rayjobs.data.readers.base import Item, Malformed, Piece, Skipped
from rayjobs.data.readers.text import MAX_LINE_BYTES, read_lines
from rayjobs.errors import UserError, suggest

HEADER_WITHIN = 20
"""The lines in which a header is looked for, below a title or notes."""

# Each is (separator, whether quotes enclose cells). Text is full of stray quotes, so a TSV takes them as written
# unless its own header is quoted.
DIALECTS = {"tsv": [("\t", False), ("\t", True)], "csv": [(",", True), (";", True), ("\t", True), ("|", True)]}

Line = tuple[int, str | Malformed]


def fold(name: str) -> str:
    """A column's name as it is compared."""
    return "_".join(name.casefold().split())


@dataclass(frozen=True)
class Layout:
    separator: str
    quoted: bool
    names: list[str]
    line: int
    """The header's line, or 0 where the file has none."""


def _trimmed(cells: list[str], keep: int = 0) -> list[str]:
    """Without the empty cells that spreadsheets add on the right."""
    while len(cells) > keep and not cells[-1].strip():
        cells.pop()
    return cells


def _split(line: str, separator: str, quoted: bool) -> list[str]:
    try:
        cells = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if quoted else line.split(separator)
        )
    except csv.Error:
        return []
    return _trimmed([cell.strip() for cell in cells])


def find_layout(file: str, kind: str, needed: Collection[str], names: Sequence[str] | None, key: str) -> Layout | None:
    """The header is the first line that has the `needed` columns. None stands for an empty file."""
    closest, missing = None, list(needed)
    for number, line in islice(read_lines(Piece(file, 0)), HEADER_WITHIN):
        if isinstance(line, Malformed):
            if closest is None and not names:
                raise UserError(f"{file}:{number}: {line.problem}.")
            continue
        layouts = [Layout(*dialect, _split(line, *dialect), number) for dialect in DIALECTS[kind]]
        if not all(layout.names for layout in layouts):
            continue
        if names:
            chosen = next((layout for layout in layouts if len(layout.names) == len(names)), layouts[0])
            return Layout(chosen.separator, chosen.quoted, list(names), 0)
        for layout in sorted(layouts, key=lambda layout: -len(layout.names)):
            absent = [name for name in needed if fold(name) not in map(fold, layout.names)]
            if not absent:
                return layout
            if closest is None or len(absent) < len(missing):
                closest, missing = layout, absent
    if closest is None:
        return Layout(*DIALECTS[kind][0], list(names), 0) if names else None
    hint = suggest(missing[0], [name[:40] for name in closest.names])
    if len(closest.names) == 1 and kind == "tsv" and any(mark in closest.names[0] for mark in ",;"):
        hint = f"It has no tabs; if it is a CSV file, set {key}.format=csv."
    raise UserError(
        f"{file}:{closest.line}: the header has no column '{missing[0]}'. {hint} "
        f"{key}.columns says which column holds a field, and {key}.names stands in for a missing header."
    )


def _quoted_rows(lines: Iterator[Line], separator: str) -> Iterator[tuple[int, list[str] | Malformed]]:
    """Rows that may span lines. After a broken one, reading goes on at its second line, so no row is swallowed."""
    csv.field_size_limit(MAX_LINE_BYTES)
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(lines, None):
            taken.append(line)
            yield "?\n" if isinstance(line[1], Malformed) else line[1] + "\n"

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True):
                broken = [(number, line) for number, line in taken if isinstance(line, Malformed)]
                yield broken[0] if broken else (taken[0][0], cells)
                taken.clear()
            return
        except csv.Error as error:
            yield taken[0][0], Malformed(f"its quotes do not pair up ({error}); a quote within quotes is written twice")
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def read_delimited(piece: Piece, layout: Layout) -> Iterator[Item]:
    """Each row's cells by the names in the header."""
    lines = read_lines(piece)
    for number, _ in islice(lines, 0 if piece.start else layout.line):
        if number < layout.line:
            yield number, Skipped("line above the header")
    rows = (
        _quoted_rows(lines, layout.separator)
        if layout.quoted
        else ((number, line.split(layout.separator) if isinstance(line, str) else line) for number, line in lines)
    )
    width = len(layout.names)
    for number, cells in rows:
        if isinstance(cells, Malformed):
            yield number, cells
        elif not any(map(str.strip, cells)):
            yield number, Skipped("blank line")
        elif len(_trimmed(cells, width)) != width:
            yield number, Malformed(f"it has {len(cells)} fields, not {width} ({', '.join(layout.names)})")
        elif width > 1 and all(cell.strip() == name for cell, name in zip(cells, layout.names, strict=True)):
            yield number, Skipped("repeated header")
        else:
            yield number, dict(zip(layout.names, cells, strict=True))
