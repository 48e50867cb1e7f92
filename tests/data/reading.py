"""Every reader behind one call. As a script, it reads a file under a cap on memory and processor time."""

import resource
import sys

from rayjobs.config.loading import load_config
from rayjobs.data.blocks import Notes, good_rows
from rayjobs.data.files import Files
from rayjobs.data.readers.arrays import Arrays
from rayjobs.data.readers.pairs import LinePairs
from rayjobs.data.readers.squad import Questions
from rayjobs.data.readers.tables import Table, TableSource
from rayjobs.data.readers.text import TextLines
from rayjobs.errors import UserError
from rayjobs.models.chaincoder.readers import Problems
from rayjobs.models.limu import settings as limu
from rayjobs.models.limu.windows import Windows

READERS = {
    "text": lambda files, source: TextLines(files),
    "pairs": lambda files, source: LinePairs(files[:1], files[-1:]),
    "table": lambda files, source: Table(files, source, ["text", "label"], text=["text"]),
    "questions": Questions,
    "problems": Problems,
    "arrays": lambda files, source: Arrays({"x": files}),
    "recording": lambda files, source: Windows(
        Files(files, "key"), limu.Settings(channels=3, window=2, rate=10), source, "predict"
    ),
}


def records(kind, path, **settings):
    source = (limu.Source if kind == "recording" else TableSource)(name="s", **settings)
    reader = READERS[kind](Files(str(path), "key").all(), source)
    return (row for piece in reader.pieces() for _, row in good_rows(reader.read(piece), piece, source, Notes()))


def read(kind, path, content=None, **settings):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(records(kind, path, **settings))


if __name__ == "__main__":
    with open("/proc/self/statm") as statm:
        mapped = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (768 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for argument in sys.argv[1:]:
        kind, _, file = argument.partition(":")
        try:
            if kind == "config":
                load_config(file)
            else:
                count = sum(1 for _ in records(kind.rstrip("?"), file, skip_malformed=kind.endswith("?")))
                print(f"{count} records", flush=True)
        except UserError as error:
            print(repr(str(error)), flush=True)
