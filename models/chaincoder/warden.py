"""The first process inside the sandbox. It runs one program on one input after another, each in a limited child.

`sandbox.py` passes this file's text to a bare interpreter. Requests are a length and bytes: the program, then each
input. A reply is `REPLY` and the program's output. Expected outputs never come in here.
"""

import ctypes
import os
import resource
import select
import site
import struct
import sys

REPLY = "<BI"
"""An index into `STATUSES`, and the length of the output."""
STATUSES = ("ok", "error", "time", "memory", "output")
_SIGKILL, _SIGXFSZ = 9, 25
_OUT_OF_MEMORY = 86

# The audit code of each architecture, and its calls that take memory beyond the address-space limit or reach
# another process: shmget, semget, msgget, mount, unshare, ptrace, setpgid, setsid, socket, fsopen, io_uring_setup.
DENIED = {
    "x86_64": (0xC000003E, (29, 64, 68, 165, 272, 101, 109, 112, 41, 430, 425)),
    "aarch64": (0xC00000B7, (194, 190, 186, 40, 97, 117, 154, 157, 198, 430, 425)),
}


def _deny_calls() -> None:
    """Install a seccomp filter that answers the denied calls, and those of any other ABI, with EPERM."""
    architecture, calls = DENIED[os.uname().machine]
    load, equal, at_least, answer = 0x20, 0x15, 0x35, 0x06
    refuse = (answer, 0, 0, 0x50001)
    code = [(load, 0, 0, 4), (equal, 1, 0, architecture), refuse, (load, 0, 0, 0), (at_least, 0, 1, 1 << 30), refuse]
    for call in calls:
        code += (equal, 0, 1, call), refuse
    code.append((answer, 0, 0, 0x7FFF0000))
    text = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
    program = struct.pack("HP", len(code), ctypes.addressof(text))
    if _LIBC.prctl(22, ctypes.c_ulong(2), program):  # PR_SET_SECCOMP, SECCOMP_MODE_FILTER
        raise OSError("seccomp is not available")


def _confine(streams: list[int], memory: int, processes: int, output: int, user: int) -> None:
    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(3, 64)
    if os.getuid() == 0:  # the kernel exempts root from the limit on processes
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {"AS": memory, "NPROC": processes, "FSIZE": output, "NOFILE": 32, "CORE": 0, "MSGQUEUE": 0}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    _LIBC.signal(_SIGXFSZ, None)  # Python ignores it, and a program could then catch the error and print on
    _deny_calls()


def _request() -> bytes:
    header = _REQUESTS.read(4)
    if not header:
        os._exit(0)
    return _REQUESTS.read(int.from_bytes(header, "little"))


def _watch(child: int, streams: list[int], seconds: float, output: int) -> bytes:
    handle = os.pidfd_open(child)
    in_time = select.select([handle], [], [], seconds)[0]
    os.close(handle)
    os.kill(child, _SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os.killpg(child, _SIGKILL)  # whatever it started: the filter keeps those in its group
        while True:
            os.waitpid(-child, 0)
    except (ProcessLookupError, ChildProcessError):
        pass
    printed, complained = (os.pread(stream, output, 0) for stream in streams[1:])
    if max(len(printed), len(complained)) >= output:
        status = "output"
    elif not in_time:
        status = "time"
    else:
        status = "memory" if code == _OUT_OF_MEMORY else "error" if code or complained else "ok"
    return struct.pack(REPLY, STATUSES.index(status), len(printed)) + printed


def _serve(seconds: float, memory: int, processes: int, output: int, user: int) -> bytes:
    """Answers requests for ever, and returns the program only in a confined child."""
    source = _request()
    while True:
        streams = [os.memfd_create(name) for name in ("stdin", "stdout", "stderr")]
        os.pwrite(streams[0], _request(), 0)
        if not (child := os.fork()):
            _confine(streams, memory, processes, output, user)
            return source
        _REPLIES.write(_watch(child, streams, seconds, output))
        _REPLIES.flush()
        for stream in streams:
            os.close(stream)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this runs only inside the sandbox")
    _LIBC = ctypes.CDLL(None)
    _REQUESTS, _REPLIES = os.fdopen(0, "rb", closefd=False), os.fdopen(1, "wb", closefd=False)
    site.setquit()
    _source = _serve(float(sys.argv[1]), *map(int, sys.argv[2:]))
    del sys.argv[1:]
    _warden, sys.modules["__main__"] = sys.modules["__main__"], type(sys)("__main__")
    try:
        exec(compile(_source.decode(), "program.py", "exec"), vars(sys.modules["__main__"]))
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
