"""JSON Lines: one object per line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rayjobs.data.readers.base import Item, Malformed, Piece, Skipped
from rayjobs.data.readers.text import LineReader, read_lines
from rayjobs.errors import UserError

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def is_unicode(value: Any) -> bool:
    """False where JSON's escapes spelled half a surrogate pair, which no tokeniser or shard can hold."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True


def _parse(line: str) -> dict[str, Any] | Malformed:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return Malformed(f"it is not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})")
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
