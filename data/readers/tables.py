"""Records with named columns, from TSV, CSV, JSON Lines or Parquet."""

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from rayjobs import storage
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Row
from rayjobs.data.readers.delimited import Layout, find_layout, fold, named_layout, nearest, read_delimited
from rayjobs.data.readers.json_lines import JsonLines
from rayjobs.data.readers.opening import plain_name
from rayjobs.data.readers.parquet import RowGroups, open_parquet, read_rows, row_groups
from rayjobs.data.readers.text import line_pieces
from rayjobs.data.sources import Source
from rayjobs.errors import UserError, suggest

ENDINGS = {"tsv": "tsv", "csv": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "parquet": "parquet"}


class TableSource(Source):
    """A source that can be read from tables. A task's `Source` subclasses this."""

    FIELDS: ClassVar[tuple[str, ...]] = ()
    """The fields that `columns` may name. Empty allows any."""

    format: Literal["tsv", "csv", "jsonl", "parquet"] | None = None
    """The format of the files. By default, each one's ending tells."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The column that holds a field, where their names differ: `{text: sentence}`."""
    names: list[str] | None = None
    """The names of the columns, in order, for TSV or CSV files that have no header."""

    @model_validator(mode="after")
    def _known_fields(self) -> Self:
        for name in self.columns:
            if self.FIELDS and name not in self.FIELDS:
                raise ValueError(
                    f"columns maps fields to columns, and '{name}' is no field. {suggest(name, self.FIELDS)}"
                )
        return self

    def format_of(self, file: str) -> str | None:
        """None where neither the setting nor the file's ending says that it is a table."""
        return self.format or ENDINGS.get(plain_name(file).rpartition(".")[2])


class Table(Reader):
    """Rows as `{field: value}`. Cells of TSV and CSV are text, and JSON and Parquet keep their types.

    A row that lacks a `required` field is malformed. An `optional` one may be absent, unless `source.columns` names
    it. Fields in `text` must be strings. Other columns are dropped, unless `rest` keeps them under their own names.
    """

    def __init__(
        self,
        files: list[str],
        source: TableSource,
        required: Sequence[str],
        optional: Sequence[str] = (),
        *,
        text: Collection[str] = (),
        rest: bool = False,
    ) -> None:
        super().__init__(files)
        self.key = f"sources.{source.name}"
        self.names, self.text, self.rest = source.names, text, rest
        # A column that was given to one field is not also an optional field of its own name.
        fields = [
            *required,
            *(name for name in optional if name in source.columns or name not in source.columns.values()),
        ]
        self.columns = {name: source.columns.get(name, name) for name in fields}
        self.needed = [self.columns[name] for name in fields if name in required or name in source.columns]
        self.formats = {file: source.format_of(file) for file in files}
        for file, kind in self.formats.items():
            if kind is None:
                raise UserError(
                    f"{file}: its name tells no format. Set {self.key}.format to tsv, csv, jsonl or parquet."
                )

    def pieces(self) -> list[Piece]:
        pieces: list[Piece] = []
        for file in self.files:
            if self.formats[file] == "parquet":
                pieces += row_groups(file)
            elif self.formats[file] != "jsonl" and (layout := self._layout(file)) and layout.quoted:
                pieces.append(Piece(file, storage.info(file).size))  # a byte range could start within quotes
            else:
                pieces += line_pieces([file])
        return pieces

    def read(self, piece: Piece) -> Iterator[Item]:
        if isinstance(piece, RowGroups):
            items = self._parquet(piece)
        elif self.formats[piece.file] == "jsonl":
            items = JsonLines([piece.file]).read(piece)
        elif layout := self._layout(piece.file):
            items = read_delimited(piece, layout)
        else:
            return
        names: list[str] | None = None
        for number, item in items:
            if isinstance(item, dict):
                if names != list(item):
                    names = list(item)
                    found = self._match(names)
                    all_text = self.formats[piece.file] in ("tsv", "csv")  # and its header was checked
                if all_text and not self.rest:
                    yield number, {field: item[name] for field, name in found.items()}
                else:
                    yield number, self._pick(item, found)
            else:
                yield number, item

    def _layout(self, file: str) -> Layout | None:
        kind = str(self.formats[file])
        layout = named_layout(file, kind, self.names) if self.names else find_layout(file, kind, self.needed, self.key)
        if layout:
            self._check(file if layout.line else f"{self.key}.names", layout.names)
        return layout

    def _check(self, holder: str, names: list[str]) -> None:
        found = self._match(names)
        for field, column in self.columns.items():
            if field not in found and column in self.needed:
                raise UserError(f"{holder} has {self._lacks(field, names)}.")
            alike = [name for name in names if name == column] or [name for name in names if fold(name) == fold(column)]
            if len(alike) > 1:
                raise UserError(f"{holder} has two columns called '{found[field]}'. Rename one.")

    def _match(self, names: list[str]) -> dict[str, str]:
        """Each field's column as the file spells it. The exact spelling wins over one that differs in case."""
        spelled = {fold(name): name for name in names} | {name: name for name in names}
        found = {field: spelled.get(column) or spelled.get(fold(column)) for field, column in self.columns.items()}
        return {field: name for field, name in found.items() if name}

    def _lacks(self, field: str, names: Collection[str]) -> str:
        column = self.columns[field]
        return f"no '{column}'. {nearest(column, names)} {self.key}.columns.{field} says which column to read"

    def _pick(self, item: Row, found: dict[str, str]) -> Row | Malformed:
        row = {name: value for name, value in item.items() if name not in found.values()} if self.rest else {}
        for field, column in self.columns.items():
            value = item[found[field]] if field in found else None
            if value is None and column in self.needed:
                return Malformed(f"its '{column}' is null" if field in found else f"it has {self._lacks(field, item)}")
            if value is not None and field in self.text and not isinstance(value, str):
                return Malformed(f"its '{column}' should be text, not {repr(value)[:40]}")
            if value is not None:
                row[field] = value
        return row

    def _parquet(self, piece: RowGroups) -> Iterator[Item]:
        with open_parquet(piece.file) as parquet:
            names = parquet.schema_arrow.names
            self._check(piece.file, names)
            yield from read_rows(parquet, piece, None if self.rest else sorted(set(self._match(names).values())))
