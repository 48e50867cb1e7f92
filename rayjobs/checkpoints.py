"""Checkpoint folders. The manifest is written last and holds checksums, so one is whole or it is not there."""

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
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content, durable=True)
    checksums = {name: zlib.crc32(content) for name, content in files.items()}
    storage.write_json(f"{folder}/{MANIFEST}", {"files": checksums, **contents}, durable=True)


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
            return cls(folder, storage.read_json(f"{folder}/{MANIFEST}"))
        except (FileNotFoundError, ValueError):
            raise Damaged(f"{folder}/{MANIFEST} is missing or damaged") from None

    def read(self, name: str) -> bytes:
        try:
            content = storage.read(f"{self.folder}/{name}")
        except FileNotFoundError:
            raise Damaged(f"{self.folder}/{name} is missing") from None
        if zlib.crc32(content) != self.contents["files"][name]:
            raise Damaged(f"{self.folder}/{name} is damaged: its checksum differs")
        return content

    def weights(self) -> bytes:
        return self.read(next(iter(self.contents["files"])))
