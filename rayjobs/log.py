"""A folder's log. It never raises once it is open: failing storage is reported by the checkpoint, with its remedy."""

import os
import threading
import time
from contextlib import suppress

from rayjobs import storage
from rayjobs.settings import is_uri

UPLOAD_SECONDS = 10


class Log:
    """Buckets cannot append, so there each command has a file of its own, which is uploaded whole now and then."""

    def __init__(self, folder: str) -> None:
        self._lines: list[str] = []
        self._uploaded = 0
        self._closed = threading.Event()
        self._uploader = threading.Thread(target=self._keep_uploading, daemon=True)
        if is_uri(folder):
            self.path = f"{folder}/logs/rayjobs-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.log"
            self._uploader.start()
        else:
            self.path = f"{folder}/logs/rayjobs.log"
            os.makedirs(f"{folder}/logs", exist_ok=True)

    def write(self, text: str) -> None:
        line = f"{time.strftime('%F %T')} {text}\n"
        if is_uri(self.path):
            self._lines.append(line)
            return
        with suppress(OSError), open(self.path, "a", encoding="utf-8") as file:
            file.write(line)

    def _keep_uploading(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(UPLOAD_SECONDS)
            if len(lines := self._lines.copy()) > self._uploaded:
                with suppress(OSError):
                    storage.write(self.path, "".join(lines).encode())
                    self._uploaded = len(lines)

    def close(self) -> None:
        self._closed.set()
        if self._uploader.is_alive():
            self._uploader.join(UPLOAD_SECONDS)
