"""The processes that the soak started. It can name and kill no others."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from rayjobs import cli
from tests.support import environment

ROOT = Path(__file__).parents[2]
PATIENCE = 300
"""Seconds for anything to happen. Only a hang takes that long."""
LIBC = ctypes.CDLL(None, use_errno=True)
PR_SET_CHILD_SUBREAPER = 36
AWAITED = set()
"""The children whose exit codes their starters collect."""


def adopt_orphans():
    """A killed driver's processes then stay among this one's descendants, however they detach themselves."""
    assert not LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(root=None):
    """The live ones. Dead orphans are also cleared away, as init would, since Ray takes a zombie for alive."""
    children = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
            if state == "Z" and int(parent) == os.getpid() and int(pid) not in AWAITED:
                os.waitpid(int(pid), os.WNOHANG)
            children.setdefault(int(parent), []).append((int(pid), state))
    found = list(children.get(root or os.getpid(), []))
    for pid, _ in found:
        found += children.get(pid, [])
    return {pid for pid, state in found if state != "Z"}


def kill(pids):
    """Returns whether any was alive."""
    ours = descendants() & set(pids)
    for pid in ours:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert_gone(ours)
    return bool(ours)


def holds(pid, file):
    with suppress(OSError):
        return any(os.readlink(each) == str(file) for each in Path(f"/proc/{pid}/fd").iterdir())
    return False


def wait(condition, what, seconds=PATIENCE):
    deadline, started = time.monotonic() + seconds, time.monotonic()
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.002 if time.monotonic() < started + 1 else 0.02)
    return found


def assert_gone(among=None):
    deadline = time.monotonic() + 60
    while left := descendants() if among is None else descendants() & among:
        assert time.monotonic() < deadline, "left behind:\n" + "\n".join(
            Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ").strip()[:200] for pid in left
        )
        time.sleep(0.05)


def _command(arguments, log, variables):
    with open(log, "wb") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if "--in-process" not in arguments:
        os.execve(sys.executable, [sys.executable, "-m", "rayjobs", *arguments], environment(variables))
    sys.argv = ["rayjobs", *arguments]
    cli.main()


def start(arguments, log, variables):
    """A `rayjobs` command. One that needs no Ray is forked, to spare it the imports."""
    process = multiprocessing.get_context("fork").Process(target=_command, args=(arguments, log, variables))
    process.start()
    AWAITED.add(process.pid)
    return process
