"""JSON Lines: one object per line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rayjobs.data.readers.base import Item, Malformed, Piece, Skipped
from rayjobs.data.readers.text import LineReader, read_lines
from rayjobs.errors import UserError

MAX_DEPTH = 100

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"JSON is limited to {MAX_DEPTH} levels of nesting"


def is_unicode(value: Any) -> bool:
    """False where JSON's escapes spelled half a surrogate pair, which no tokeniser or shard can hold."""
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        return False
    return True


def load_json(text: str) -> Any:
    """`json.loads` within limits, so that later code can recurse. A fault raises `ValueError`."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        level: list[Any] = [[value]]
        for _ in range(MAX_DEPTH + 1):
            inner = (each for outer in level for each in (outer.values() if type(outer) is dict else outer))
            if not (level := [each for each in inner if type(each) in (dict, list)]):
                return value
        raise ValueError(_TOO_DEEP)
    return value


def _parse(line: str) -> dict[str, Any] | Malformed:
    try:
        value = load_json(line)
    except json.JSONDecodeError as error:
        return Malformed(f"it is not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})")
    except ValueError as error:
        return Malformed(str(error).partition(";")[0])  # the rest is advice for programmers
    if not isinstance(value, dict):
        return Malformed("it should be a JSON object, in braces")
    if _SURROGATE.search(line) and not is_unicode(value):
        return Malformed("a \\u escape in it is half of a character")
    return value


class JsonLines(LineReader):
    """Each line's object, whole. `Table` picks and checks named fields."""

    def read(self, piece: Piece) -> Iterator[Item]:
        for number, line in read_lines(piece):
            if isinstance(line, Malformed):
                yield number, line
            elif not line.strip():
                yield number, Skipped("blank line")
            elif number == 1 and not piece.start and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise UserError(f"{piece.file} is not JSON Lines. Write one object per line, with no list around them.")
            else:
                yield number, _parse(line)
