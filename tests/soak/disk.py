"""Faults of storage: a disk that fills up, and files that rot."""

import os
import subprocess
from contextlib import contextmanager, suppress

from tests.soak.processes import LIBC

CLONE_NEWNS = 0x20000


def can_mount():
    """Moves this process into a mount namespace of its own, so that no one else sees its disks."""
    return not LIBC.unshare(CLONE_NEWNS) and not subprocess.run(["mount", "--make-rprivate", "/"]).returncode


@contextmanager
def small_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", folder], check=True)
    try:
        yield
    except BaseException:
        subprocess.run(["cp", "-a", folder, f"{folder}-kept"])
        raise
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(ballast):
    """Take all the room that is left on a small disk."""
    assert os.path.ismount(ballast.parent)
    with open(ballast, "ab", buffering=0) as file, suppress(OSError):
        while file.write(bytes(1 << 20)):
            pass


def damage(file, rng):
    """Cut a file short, or change one of its digits or letters."""
    content = bytearray(file.read_bytes())
    if rng.random() < 0.5:
        del content[rng.randrange(len(content) - 1) :]
    else:
        content[rng.choice([at for at, byte in enumerate(content) if byte in b"23456789bcde"])] ^= 1
    file.write_bytes(content)
