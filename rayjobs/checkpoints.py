"""Checkpoint folders. The manifest is written last and holds checksums, so one is whole or it is not there."""

import json
import re
import zlib
from dataclasses import dataclass
from typing import Any

from rayjobs import storage
from rayjobs.errors import RunFailed

MANIFEST = "rayjobs.json"
MODEL = "model.safetensors"
TRAINING = "training.safetensors"


class Damaged(RunFailed):
    """A checkpoint that was published and no longer reads back."""


def name_of(step: int) -> str:
    """A checkpoint's path within its run."""
    return f"checkpoints/step-{step:08d}"


def folders(run: str) -> list[int]:
    """The steps that have a folder, published or not, oldest first."""
    names = storage.listing(f"{run}/checkpoints")
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-[0-9]+", name))


def published(run: str) -> list[int]:
    return [step for step in folders(run) if storage.exists(f"{run}/{name_of(step)}/{MANIFEST}")]


def publish(folder: str, files: dict[str, bytes], contents: dict[str, Any]) -> None:
    storage.remove_partials(folder)
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content, durable=True)
    contents = {"files": {name: zlib.crc32(content) for name, content in files.items()}, **contents}
    storage.write_json(f"{folder}/{MANIFEST}", contents | {"checksum": _checksum(contents)}, durable=True)


def _checksum(contents: dict[str, Any]) -> int:
    """Of the manifest itself, where one changed digit would resume from another place in the data."""
    return zlib.crc32(json.dumps(contents).encode())


def _stays_inside(contents: dict[str, Any]) -> bool:
    """The folder may be someone else's, and a fork reads and writes the files that its manifest names."""
    try:
        names, bests = [*contents["files"], *contents.get("history", ())], contents["progress"].get("bests", {})
        plain = all(re.fullmatch(r"\w[\w.-]*", name) for name in names)
        return plain and all(best["checkpoint"] == name_of(best["step"]) for best in bests.values())
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


def withdraw(folder: str) -> None:
    storage.remove(f"{folder}/{MANIFEST}")  # first, so that a kill leaves no published half
    storage.remove(folder)


@dataclass(frozen=True)
class Checkpoint:
    """A published checkpoint, or an export."""

    folder: str
    contents: dict[str, Any]

    @classmethod
    def open(cls, folder: str) -> "Checkpoint":
        try:
            contents = storage.read_json(f"{folder}/{MANIFEST}")
        except (FileNotFoundError, ValueError):
            raise Damaged(f"{folder}/{MANIFEST} is missing or damaged") from None
        if contents.pop("checksum", None) not in (None, _checksum(contents)):
            raise Damaged(f"{folder}/{MANIFEST} is damaged: its checksum differs")
        if not _stays_inside(contents):
            raise Damaged(f"{folder}/{MANIFEST} is damaged: it does not name its own run's files")
        return cls(folder, contents)

    def read(self, name: str) -> bytes:
        try:
            content = storage.read(f"{self.folder}/{name}")
        except FileNotFoundError:
            raise Damaged(f"{self.folder}/{name} is missing") from None
        if zlib.crc32(content) != self.contents["files"].get(name):
            raise Damaged(f"{self.folder}/{name} is damaged: its checksum differs")
        if content[8:9] != b"{":  # after the header's length
            raise Damaged(f"{self.folder}/{name} is not a safetensors file")
        return content

    def weights(self) -> bytes:
        return self.read(next(iter(self.contents["files"])))
