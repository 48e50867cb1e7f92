"""`ray job submit` runs a temporary copy of the project, whose place differs from node to node and from job to job."""

import os
import re
import sys

_COPY = re.compile(r".*/working_dir_files/(_ray_pkg_[^/]+)(/.*)?")


def is_uploaded(path: str) -> bool:
    return bool(_COPY.fullmatch(path))


def lasting(path: str) -> str:
    """Where results that were aimed at the copy go instead: under `RAYJOBS_STORAGE`, or else `~/rayjobs`."""
    if not (match := _COPY.fullmatch(path)):
        return path
    return os.path.expanduser(os.environ.get("RAYJOBS_STORAGE") or "~/rayjobs").rstrip("/") + (match[2] or "")


def on_this_node(path: str) -> str:
    """A file of the driver's copy, in this node's."""
    if (match := _COPY.fullmatch(path)) and not os.path.exists(path):
        return next((folder + (match[2] or "") for folder in sys.path if folder.endswith(match[1])), path)
    return path
