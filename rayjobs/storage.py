"""Files by path or bucket URI, through pyarrow's filesystems."""

import contextlib
import json
import os
import posixpath
import uuid
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from pyarrow import fs

from rayjobs.errors import UserError
from rayjobs.redaction import holds_credentials, without_secrets
from rayjobs.settings import is_uri

FORMAT = 1
"""The version that every stored manifest and summary carries."""
PARTIAL = ".partial"


@cache
def _bucket(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        return fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"cannot open {uri}: {error}") from None


def _checked(uri: str) -> str:
    if holds_credentials(uri):
        remedy = "Give the plain URI, and put credentials and options in the environment"
        raise UserError(f"{without_secrets(uri)} has a user name or a query, which would be stored. {remedy}.")
    return uri


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """The filesystem that holds `path`, and the path within it."""
    if not is_uri(path):
        return fs.LocalFileSystem(), os.path.abspath(path)
    scheme, _, rest = _checked(path).partition("://")
    host, _, inside = rest.partition("/")
    filesystem, base = _bucket(f"{scheme}://{host}/")
    return filesystem, posixpath.join(base, inside).rstrip("/")


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path)
    if path.startswith("file://"):
        return urlsplit(path).path
    return _checked(path).rstrip("/") if is_uri(path) else os.path.abspath(os.path.expanduser(path))


def info(path: str) -> fs.FileInfo:
    filesystem, inside = locate(path)
    return filesystem.get_file_info(inside)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def listing(folder: str, *, recursive: bool = False) -> dict[str, fs.FileInfo]:
    """What a folder holds, by path relative to it. A missing folder holds nothing."""
    filesystem, inside = locate(folder)
    found = filesystem.get_file_info(fs.FileSelector(inside, allow_not_found=True, recursive=recursive))
    return {entry.path[len(inside) :].lstrip("/"): entry for entry in found}


def open_file(path: str) -> pa.NativeFile:
    """Open for reading at any position."""
    filesystem, inside = locate(path)
    return filesystem.open_input_file(inside)


def read(path: str) -> bytes:
    with open_file(path) as file:
        return bytes(file.read())


def write(path: str, content: bytes | pa.Buffer, *, durable: bool = False) -> None:
    """Publish a file whole or not at all. A `durable` one also survives the machine losing power."""
    if is_uri(path):
        filesystem, inside = locate(path)
        with filesystem.open_output_stream(inside, compression=None) as stream:
            stream.write(content)
        return
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.remove(partial)
        raise OSError(error.errno, error.strerror, path) from None


def keep_out_of_git(folder: str) -> None:
    """That also keeps a folder out of `ray job submit`'s upload."""
    if not is_uri(folder):
        write(f"{folder}/.gitignore", b"*\n")


def remove(path: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    filesystem, inside = locate(path)
    kind = filesystem.get_file_info(inside).type
    if kind == fs.FileType.Directory:
        filesystem.delete_dir(inside)
    elif kind == fs.FileType.File:
        filesystem.delete_file(inside)


def remove_partials(folder: str) -> None:
    """Delete what killed writers left half written. Only a folder's one writer may."""
    if not is_uri(folder):
        for name in listing(folder):
            if name.endswith(PARTIAL):
                remove(f"{folder}/{name}")


def write_json(path: str, content: dict[str, Any], *, durable: bool = False) -> None:
    write(path, json.dumps({"format": FORMAT, **content}, indent=1).encode() + b"\n", durable=durable)


def read_json(path: str) -> dict[str, Any]:
    """Read what `write_json` wrote. A damaged file raises `ValueError`."""
    content = json.loads(read(path))
    if not isinstance(content, dict) or not isinstance(version := content.pop("format", None), int):
        raise ValueError(f"{path} has no format version")
    if version > FORMAT:
        raise UserError(f"{path} has format {version}, and this rayjobs reads up to {FORMAT}. Upgrade rayjobs.")
    return content
