"""Problems in the APPS layout, as folders or tables, and folders of Python files."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rayjobs import storage
from rayjobs.data.readers.base import Item, Malformed, Piece, Reader, Row, Skipped
from rayjobs.data.readers.json_lines import is_unicode, load_json
from rayjobs.data.readers.opening import plain_name, read_whole
from rayjobs.data.readers.tables import Table, TableSource
from rayjobs.errors import UserError

_FOLDER_FIELDS = {"question.txt": "question", "solutions.json": "solutions", "input_output.json": "input_output"}


@dataclass(frozen=True)
class Problem:
    question: str
    solutions: list[str]
    examples: list[tuple[str, str]]
    """Standard input and the expected output. No input occurs twice, so a hidden example was never shown."""


class CallBased(ValueError):
    """APPS also has problems that call a function."""


def _json(row: Row, field: str, empty: Any) -> Any:
    """APPS on Hugging Face holds these fields as JSON within a string."""
    value = row.get(field)
    if isinstance(value, str) and value.strip():
        try:
            value = load_json(value)
        except ValueError as error:
            raise ValueError(f"its '{field}' is not valid JSON ({error})") from None
        if not is_unicode(value):
            raise ValueError(f"a \\u escape in its '{field}' is half of a character")
        return value or empty
    return empty if isinstance(value, str) else value or empty


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if type(value) is int:
        value = str(value)
    if not isinstance(value, str):
        raise ValueError(f"an input or output should be text or a list of lines, not {repr(value)[:40]}")
    return value.replace("\r\n", "\n")


def problem_of(row: Row) -> Problem:
    """Raises `ValueError` with what is wrong."""
    solutions, tests = _json(row, "solutions", []), _json(row, "input_output", {"inputs": [], "outputs": []})
    if not isinstance(solutions, list) or not all(isinstance(each, str) for each in solutions):
        raise ValueError("its 'solutions' should be a list of programs")
    if isinstance(tests, dict) and tests.get("fn_name"):
        raise CallBased("it calls a function and does not read standard input")
    if not isinstance(tests, dict) or not all(isinstance(tests.get(side), list) for side in ("inputs", "outputs")):
        raise ValueError("its 'input_output' should hold two lists, 'inputs' and 'outputs'")
    if len(tests["inputs"]) != len(tests["outputs"]):
        raise ValueError(f"it has {len(tests['inputs'])} inputs and {len(tests['outputs'])} outputs")
    examples: dict[str, str] = {}
    for given, wanted in zip(tests["inputs"], tests["outputs"], strict=True):
        examples.setdefault(_text(given).removesuffix("\n") + "\n", _text(wanted))
    solutions = [each.removeprefix("\ufeff") for each in solutions]
    return Problem(_text(row.get("question") or ""), solutions, list(examples.items()))


class Problems(Reader):
    """Rows of `question`, `solutions` and `input_output`: a table's, or one per folder that holds those files."""

    def __init__(self, files: list[str], source: TableSource) -> None:
        self.folders: dict[str, list[str]] = {}
        for file in files:
            if plain_name(file) in _FOLDER_FIELDS:
                self.folders.setdefault(posixpath.dirname(file), []).append(file)
        others = [file for file in files if posixpath.dirname(file) not in self.folders]
        tables = [file for file in others if source.format_of(file)]
        if not self.folders and not tables:
            raise UserError(
                f"sources.{source.name}: no problems among {files[0]} and the rest. Give JSON Lines files or folders "
                f"that hold {', '.join(_FOLDER_FIELDS)}. For Python files, set sources.{source.name}.kind=code."
            )
        self.table = Table(tables, source, ["question", "input_output"], ["solutions"], text=["question"])
        super().__init__([*tables, *(file for each in self.folders.values() for file in each)])

    def pieces(self) -> list[Piece]:
        return self.table.pieces() + [
            Piece(files[0], sum(storage.info(file).size for file in files), others=tuple(files[1:]))
            for files in self.folders.values()
        ]

    def read(self, piece: Piece) -> Iterator[Item]:
        if piece.file in self.table.formats:
            yield from self.table.read(piece)
            return
        row = {}
        for file in (piece.file, *piece.others):
            try:
                row[_FOLDER_FIELDS[plain_name(file)]] = read_whole(file).decode("utf-8-sig")
            except UnicodeDecodeError:
                yield 1, Malformed(f"{posixpath.basename(file)} is not UTF-8; save the file as UTF-8")
                return
        yield 1, row


class PythonFiles(Reader):
    """One row per `.py` file, as `{"code": text}`, decoded as Python would."""

    def __init__(self, files: list[str], name: str) -> None:
        super().__init__([file for file in files if plain_name(file).endswith(".py")])
        if not self.files:
            raise UserError(f"sources.{name}: its kind is code, and none of its files ends in .py.")

    def read(self, piece: Piece) -> Iterator[Item]:
        from importlib.util import decode_source

        try:
            code = decode_source(read_whole(piece.file))
        except (SyntaxError, UnicodeError, LookupError):
            yield 1, Skipped("not in the encoding that it declares, or else UTF-8")
        else:
            yield 1, {"code": code}
