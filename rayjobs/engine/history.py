"""A run's growing files: metrics, trace and TensorBoard events. A resume cuts them back to its checkpoint."""

import json
import math
import os
import struct
import tempfile
import time
from typing import IO, Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from rayjobs import storage
from rayjobs.runs import METRICS
from rayjobs.settings import is_uri

TRACE, EVENTS = "trace.jsonl", "events.out.tfevents.rayjobs"


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are written as null."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _framed(event: Any) -> bytes:
    """A TFRecord. tensorboardX's own writer cannot append to a file, and so cannot keep each step once."""
    body = event.SerializeToString()
    length = struct.pack("<Q", len(body))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, body))


class History:
    """Buckets cannot append, so there the files grow on the local disk and are uploaded whole."""

    def __init__(self, out: str, sizes: dict[str, int]) -> None:
        self.out = out
        self.files: dict[str, IO[bytes]] = {}
        for name in (METRICS, TRACE, EVENTS):
            if name != TRACE or storage.exists(f"{out}/{name}"):
                self._open(name, sizes.get(name, 0))
        if not self.files[EVENTS].tell():
            self._append(EVENTS, _framed(Event(wall_time=time.time(), file_version="brain.Event:2")))

    def _open(self, name: str, size: int) -> None:
        path = f"{self.out}/{name}"
        file = self.files[name] = tempfile.TemporaryFile() if is_uri(path) else open(path, "a+b")  # noqa: SIM115
        if is_uri(path) and size and storage.exists(path):
            file.write(storage.read(path))
        file.truncate(min(size, file.seek(0, os.SEEK_END)))
        file.seek(0, os.SEEK_END)

    def _append(self, name: str, content: bytes) -> None:
        if name not in self.files:
            self._open(name, 0)
        try:
            self.files[name].write(content)
            self.files[name].flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"{self.out}/{name}") from None

    def log(self, line: dict[str, Any]) -> None:
        self._append(METRICS, json.dumps(finite(line)).encode() + b"\n")
        scalars = [
            Summary.Value(tag=tag, simple_value=value)
            for tag, value in line.items()
            if tag != "step" and isinstance(value, int | float)
        ]
        self._append(EVENTS, _framed(Event(wall_time=time.time(), step=line["step"], summary=Summary(value=scalars))))

    def trace(self, lines: list[dict[str, Any]]) -> None:
        if lines:
            self._append(TRACE, "".join(json.dumps(line) + "\n" for line in lines).encode())

    def sizes(self) -> dict[str, int]:
        return {name: file.tell() for name, file in self.files.items()}

    def persist(self, sizes: dict[str, int]) -> None:
        """Make the files safe up to `sizes`. It may run in another thread while they grow."""
        for name, size in sizes.items():
            descriptor = self.files[name].fileno()
            if is_uri(self.out):
                storage.write(f"{self.out}/{name}", os.pread(descriptor, size, 0))
            else:
                os.fsync(descriptor)

    def close(self) -> None:
        for file in self.files.values():
            try:
                file.close()
            except OSError:  # a write has failed already, and said so
                continue
