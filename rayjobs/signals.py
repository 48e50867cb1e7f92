"""Turning SIGINT and SIGTERM into a request to stop at a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from rayjobs.errors import Stopped


class StopRequest:
    """Outside `deferred`, a signal raises `Stopped` at once, as there is nothing to save."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deferring = False

    def __call__(self) -> bool:
        return self.signal is not None

    def _handle(self, number: int, _: FrameType | None) -> None:
        again, self.signal = self.signal is not None, number
        if not self._deferring or (again and number == signal.SIGINT):
            raise Stopped(number)

    def install(self) -> None:
        """Also to be called after Ray has set handlers of its own."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """A first signal is only noted. A second Ctrl-C still stops at once."""
        self._deferring = True
        self.install()
        try:
            yield
        finally:
            self._deferring = False


@contextmanager
def stop_request() -> Iterator[StopRequest]:
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    request = StopRequest()
    request.install()
    try:
        yield request
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
