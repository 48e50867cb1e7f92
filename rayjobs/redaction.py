"""Text on its way to a terminal, a log or a run's folder: without secrets, and without control codes."""

import os
import re

MARK = "REDACTED"

# A password may hold a slash; digits before one are a port.
_USER_INFO = re.compile(r"://([^\s/]{1,500}|[^\s/:]{1,500}:(?![0-9]+/)[^\s@]{1,500})@")
# A glob's `?` has no `=` after it. The punctuation that follows is a sentence's or a YAML list's.
_QUERY = re.compile(r"""(://[^\s?]{0,2000}\?)[^\s/=]{1,500}=([^\s'"]*[^\s'",.:\]})])?""")
_SECRET_NAMES = ("SECRET", "TOKEN", "PASSWORD", "KEY", "CONNECTION_STRING")
_SHORTEST_SECRET = 12
"""A shorter value, such as `postgres`, is likely to turn up by chance."""
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def holds_credentials(uri: str) -> bool:
    return bool(_USER_INFO.search(uri) or _QUERY.search(uri))


def without_secrets(text: str) -> str:
    """Hides the user info and the query of URIs, and the values of variables that are named like secrets."""
    for name in os.environ:
        if name.upper().endswith(_SECRET_NAMES) and len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, MARK)
    return _QUERY.sub(rf"\1{MARK}", _USER_INFO.sub(f"://{MARK}@", text))


def printable(text: str) -> str:
    """Data, file names and folders may be someone else's, and a terminal obeys control characters."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], without_secrets(text))
