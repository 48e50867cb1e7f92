"""The errors that the command line prints without a traceback."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from types import TracebackType

from rayjobs.redaction import printable


class _Shown(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class UserError(_Shown):
    """A mistake in a config, a file or a command. The message says what, where and what to do."""


class RunFailed(_Shown):
    """A run or sweep that started and could not finish."""


class Stopped(BaseException):
    """A run or sweep that a signal ended. Like `KeyboardInterrupt`, it is not an `Exception`."""

    def __init__(self, signal: int, message: str = "stopped") -> None:
        super().__init__(signal, message)
        self.signal = signal

    def __str__(self) -> str:
        return printable(str(self.args[1]))


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to `name`, or else all of them."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names, n=1, cutoff=0.6):
        return f"Did you mean '{nearest[0]}'?"
    return f"Valid names: {', '.join(names) or 'none'}."


def users_frames(error: BaseException) -> TracebackType | None:
    """A traceback from the first frame that is neither ours nor a library's: the task's code."""
    frames = error.__traceback__
    others = (
        os.path.dirname(__file__) + os.sep,
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        "<",
        "pyarrow/",
    )
    while frames and (
        frames.tb_frame.f_code.co_filename.startswith(others) or frames.tb_frame.f_code.co_name == "<module>"
    ):
        frames = frames.tb_next
    return frames


def users_traceback(error: BaseException) -> str:
    """A bug's traceback, without the frames of ours that lead up to the task's code."""
    lines = traceback.format_exception(type(error), error, users_frames(error) or error.__traceback__)
    return printable("".join(lines).rstrip())
