"""One writer per folder. A dead writer does not block the next."""

import contextlib
import fcntl
import os
import threading
import time
import uuid

from rayjobs import storage
from rayjobs.errors import RunFailed, UserError
from rayjobs.settings import is_uri

RENEW_SECONDS = 2.0


class Lock:
    """On a disk, the kernel frees it with its holder. In a bucket it is a lease, which lapses unless renewed."""

    def __init__(self, path: str, wait: float = 0) -> None:
        self.path = path
        self._file: int | None = None
        self._owner = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        deadline = time.monotonic() + max(wait, 0.25)  # `status` holds it for an instant
        while not (self._lease() if is_uri(path) else self._flock()):
            if time.monotonic() >= deadline:
                raise UserError(
                    f"{os.path.dirname(path)} is in use by another rayjobs. Stop that one, or choose another --out."
                )
            time.sleep(0.05)

    def _flock(self) -> bool:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._file)
            return False
        return True

    def _holder(self) -> str:
        try:
            return storage.read(self.path).decode()
        except FileNotFoundError:
            return ""

    def _lease(self) -> bool:
        # Clocks differ between machines, so a lease counts as live only if it is seen to change.
        if held := self._holder():
            for _ in range(8):
                time.sleep(RENEW_SECONDS / 2)
                if (now := self._holder()) != held:
                    if now:
                        return False
                    break
        storage.write(self.path, self._owner.encode())
        self._renewer.start()
        return True

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                if not self._holder().startswith(self._owner):
                    return
                storage.write(self.path, f"{self._owner} {time.time()}".encode())

    def verify(self) -> None:
        """Before publishing: a lease may have lapsed, and been taken, while its holder was cut off."""
        if is_uri(self.path) and not self._holder().startswith(self._owner):
            raise RunFailed(f"another rayjobs has taken over {os.path.dirname(self.path)}.")

    def close(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        if self._file is not None:
            os.close(self._file)
            return
        self._renewer.join()
        with contextlib.suppress(OSError):
            if self._holder().startswith(self._owner):
                storage.remove(self.path)
