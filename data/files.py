"""From the paths in a config to the files they mean."""

import re
from fnmatch import fnmatchcase

from pyarrow import fs

from rayjobs import storage, uploads
from rayjobs.errors import UserError, suggest

_LITTER = re.compile(
    r"\..*|~\$.*|.*~|#.*#|.*:Zone\.Identifier|Icon\r|(?i:thumbs\.db|desktop\.ini)"
    r"|__pycache__|__MACOSX|_SUCCESS|_(common_)?metadata|_(started|committed)_[0-9]+"
)
"""Hidden files, and what systems, editors and Spark leave beside data."""


class Files:
    """The files of one split: one list, or one list per side of a parallel corpus."""

    def __init__(self, paths: str | list[str] | dict[str, str | list[str]], key: str) -> None:
        self.key = key
        """The setting that named them, for messages."""
        sides = paths if isinstance(paths, dict) else {"": paths}
        self.sides = {
            side: [file for path in ([each] if isinstance(each, str) else each) for file in expand(path, key)]
            for side, each in sides.items()
        }

    @property
    def has_sides(self) -> bool:
        return "" not in self.sides

    def all(self) -> list[str]:
        """The files, where the split is one list."""
        if self.has_sides:
            raise UserError(f"{self.key}: this task reads a file, a glob, a folder or a list of them, not a mapping.")
        return self.sides[""]

    def by_side(self, *names: str) -> list[list[str]]:
        """The files of each named side, where the split has exactly those."""
        if set(self.sides) != set(names):
            raise UserError(f"{self.key}: write it as {{{', '.join(f'{name}: FILES' for name in names)}}}.")
        return [self.sides[name] for name in names]


def _natural(path: str) -> tuple[list[int | str], str]:
    """Sorts shard 2 before shard 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", path))], path


def _visible(name: str) -> bool:
    return not any(map(_LITTER.fullmatch, name.split("/")))


def _matches(folder: str, parts: list[str]) -> list[str]:
    """The files under `folder` whose remaining path fits the glob `parts`."""
    kind = storage.info(folder or "/").type
    if kind != fs.FileType.Directory:
        return [folder] if kind == fs.FileType.File and not parts else []
    if parts in ([], ["**"]):
        found = storage.listing(folder, recursive=True)
        return [f"{folder}/{name}" for name, entry in found.items() if entry.is_file and _visible(name)]
    first, *rest = parts
    # A name that exists is taken as written, so a folder called `run[1]` needs no escaping.
    if storage.exists(f"{folder}/{first}") or not re.search(r"[*?[]", first):
        return _matches(f"{folder}/{first}", rest)
    names = {name: entry for name, entry in storage.listing(folder or "/").items() if _visible(name)}
    if first == "**":
        deeper = [name for name, entry in names.items() if not entry.is_file]
        return _matches(folder, rest) + [file for name in deeper for file in _matches(f"{folder}/{name}", parts)]
    files = []
    for name, entry in names.items():
        if fnmatchcase(name, first):  # in a bucket, asking about each file again would cost a request
            files += [f"{folder}/{name}"] if entry.is_file and not rest else _matches(f"{folder}/{name}", rest)
    return files


def expand(path: str, key: str) -> list[str]:
    """The files that a file name, folder or glob stands for, in natural order. Litter is left out, unless named."""
    path = storage.absolute(path)
    plain = re.split(r"[*?[]", path, maxsplit=1)[0]
    folder = path if plain == path else plain.rpartition("/")[0]
    try:
        files = _matches(folder, [part for part in path[len(folder) :].split("/") if part])
    except UnicodeError:
        raise UserError(f"{key}: the name of a file at {path!r} is not UTF-8. Rename it.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot look for {path}: {error}") from None
    if files:
        return sorted(set(files), key=_natural)
    parent, _, name = path.rpartition("/")
    beside = (
        storage.listing(parent) if plain == path and storage.info(parent or "/").type == fs.FileType.Directory else {}
    )
    hint = suggest(name, beside) if name not in beside else ""
    remedy = hint if hint.startswith("Did") else "Paths in a config are relative to its `root`."
    if uploads.is_uploaded(path):
        remedy = (
            "It did not travel with the job: `ray job submit` leaves out what .gitignore names. "
            "Put corpora in a shared folder or a bucket, and set root to that."
        )
    raise UserError(f"{key}: no file at {path}. {remedy}")
