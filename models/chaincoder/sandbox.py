"""Running untrusted programs under bubblewrap: no network, none of the user's files, and hard limits."""

import os
import shutil
import struct
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rayjobs.models.chaincoder.settings import Limits

STARTUP_SECONDS = 20
INSTALL = "Install bubblewrap: `apt-get install bubblewrap`, or `conda install -c conda-forge bubblewrap`."


class Outcome(NamedTuple):
    status: str
    """`ok` (exit code 0 and nothing on stderr), `error`, or the limit that was hit: `time`, `memory` or `output`."""
    output: str = ""

    def passes(self, expected: str) -> bool:
        return self.status == "ok" and stripped(self.output) == stripped(expected)


def stripped(text: str) -> str:
    """Without the white space around it and at the ends of its lines."""
    return "\n".join(line.rstrip() for line in text.strip().split("\n"))


def _command(limits: Limits) -> list[str]:
    prefix = Path(sys.base_prefix).resolve()
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    command = ["bwrap", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += [f"--unshare-{name}" for name in ("pid", "net", "ipc", "uts", "cgroup-try")]
    if os.geteuid() == 0:  # the warden needs these to give the program a user of no account, and to end it
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_KILL"]
    else:
        command += ["--unshare-user"]
    # Only libraries and the interpreter: the rest of /usr is where images often keep the user's project.
    for path in ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", prefix / sys.platlibdir, python):
        command += ["--dir", os.path.dirname(path), "--ro-bind-try", str(path), str(path)]
    if (packages := Path(sysconfig.get_path("stdlib")).resolve() / "site-packages").is_dir():
        command += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    command += ["--dir", "/dev", "--dev-bind", "/dev/null", "/dev/null", "--remount-ro", "/", "--chdir", "/"]
    command += [str(python), "-S", "-s", "-P", "-B", "-X", "utf8", "-W", "ignore"]
    # The kernel counts processes per user, so under root each running sandbox has a user of its own.
    user = 61_184 + threading.get_native_id() % 4_096
    values = limits.seconds, limits.memory_mib << 20, limits.processes, limits.output_kib << 10, user
    return [*command, "-c", Path(__file__).with_name("warden.py").read_text(), *map(str, values)]


def _start(limits: Limits) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    # Two arenas: glibc would reserve 64 MiB of the address space for each thread.
    environment = {"PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "2"}
    return subprocess.Popen(_command(limits), -1, shutil.which("bwrap"), pipe, pipe, pipe, env=environment)


def _request(text: str) -> bytes:
    content = text.encode(errors="replace")
    return len(content).to_bytes(4, "little") + content


@cache
def unavailable() -> str | None:
    """Why programs cannot be run here, with the remedy. None if they can."""
    if sys.platform != "linux":
        return "Programs are run only on Linux, under bubblewrap."
    if not shutil.which("bwrap"):
        return INSTALL
    with _start(Limits()) as process:
        reply, complaint = process.communicate(_request("import math; print(int(input()) + 1)") + _request("41"))
    if reply.endswith(b"42\n"):
        return None
    reason = (complaint.decode(errors="replace").strip().splitlines() or ["a test program failed"])[-1]
    return f"bubblewrap cannot make a sandbox here ({reason}). Allow user namespaces, or use another machine."


@contextmanager
def sandboxed(source: str, limits: Limits) -> Iterator[Callable[[str], Outcome]]:
    """A function that runs the program on a standard input. Each run is a new process, and all end with the block."""
    from rayjobs.models.chaincoder.warden import REPLY, STATUSES  # it imports modules that only Unix has

    process = _start(limits)
    requests, replies = process.stdin, process.stdout
    assert requests and replies
    waiting = [_request(source)]

    def run(text: str) -> Outcome:
        # The warden keeps the time. This is for a program that manages to stall the warden.
        backstop = threading.Timer(limits.seconds + STARTUP_SECONDS, process.kill)
        backstop.start()
        try:
            requests.write(b"".join([*waiting, _request(text)]))
            requests.flush()
            waiting.clear()
            status, size = struct.unpack(REPLY, replies.read(struct.calcsize(REPLY)))
            return Outcome(STATUSES[status], replies.read(min(size, limits.output_kib << 10)).decode(errors="replace"))
        except (BrokenPipeError, struct.error, IndexError):
            return Outcome("error")
        finally:
            backstop.cancel()

    with suppress(BrokenPipeError), process:
        try:
            yield run
        except BaseException:
            process.kill()
            raise
