"""Input past a limit is refused by a process whose memory and processor time are capped."""

import gzip
import io
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayjobs.data.readers import opening
from rayjobs.errors import UserError
from tests.data.reading import read

MIB = 1 << 20
CONFIG = b"task: lm\nsources: {a: {train: a}}\ntrain: {steps: 5}\n"


def zstd(content, times):
    return pa.compress(content, "zstd", asbytes=True) * times


def parquet(text):
    pq.write_table(
        pa.table({"text": text, "label": text}), stream := io.BytesIO(), compression="zstd", store_schema=False
    )
    return stream.getvalue()


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [value])


def npy(*shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


EXPANDS = "limited to expanding 250 times"
# By reader and file: the content, or the size of a sparse file, and the outcome. "?" sets skip_malformed.
CASES = {
    "text:line.txt": (lambda: 4 << 30, "line.txt:1: a line is limited to 64 MiB"),
    "pairs:pair.txt": (lambda: 4 << 30, "pair.txt:1: a line is limited to 64 MiB"),
    "questions:whole.json": (lambda: 4 << 30, "limited to 1 GiB"),
    "problems:question.txt": (lambda: 4 << 30, "limited to 1 GiB"),
    "text:line.gz": (lambda: gzip.compress(b"a" * MIB) * 4096, EXPANDS),
    "text:blank.gz": (lambda: gzip.compress(b"\n" * MIB) * 4096, EXPANDS),
    "pairs:lines.zst": (lambda: zstd(b"a\n" * MIB, 50_000), EXPANDS),
    "table?:a.csv.zst": (lambda: zstd(b"text,label\n" * MIB, 1000), EXPANDS),
    "questions:a.json.zst": (lambda: zstd(b" " * MIB, 50_000), EXPANDS),
    "arrays:a.npy.zst": (lambda: zstd(npy(25 * MIB), 1) + zstd(bytes(MIB), 100), EXPANDS),
    "table:page.parquet": (lambda: parquet(["a" * 20 * MIB]), EXPANDS),
    "table:value.parquet": (lambda: parquet(repeated("a" * 4 * MIB, 2000)), EXPANDS),
    "table:rows.parquet": (lambda: parquet(repeated("", 10_000_000)), EXPANDS),
    "arrays:huge.npy": (lambda: npy(10**9, 10**6), "cannot read"),
    "arrays:huger.npy": (lambda: npy(10**30), "cannot read"),
    "arrays:hollow.npy": (lambda: npy(10**15, 0), "shape [1000000000000000, 0]"),
    "table:deep.jsonl": (lambda: b'{"text":' + b"[" * MIB, "deep.jsonl:1: JSON is limited to 100 levels"),
    "questions:deep.json": (lambda: b"[" * MIB, "JSON is limited to 100 levels"),
    "table:digits.jsonl": (lambda: b'{"label":' + b"9" * MIB + b"}", "4300 digits"),
    "table:wide.csv": (lambda: b"a," * 400_000, "has no column"),
    "table:wider.csv": (lambda: b"abcdefg," * MIB, "a header is limited"),
    "table:open.csv": (
        lambda: b'text,label\n"' + b"\n" * 20 * MIB,
        "open.csv:2: its quotes do not pair up (a row is lim",
    ),
    "table?:reopened.csv": (lambda: b"text,label\n" + b'a","b\n' * 50_000 + b"c,1\n", "1 records"),
    "config:large.yaml": (lambda: 4 << 30, "limited to 1 MiB"),
    "config:deep.yaml": (lambda: b"[" * 500_000, "limited to 32 levels"),
    "config:text.yaml": (lambda: CONFIG + b"x-a: &a " + b"a" * 200_000 + b"\nx-b: [" + b"*a," * 9000 + b"]", "16 MiB"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space as Linux does")
def test_input_past_a_limit_is_refused_within_a_cap(tmp_path):
    for case, (make, _) in CASES.items():
        with open(tmp_path / case.partition(":")[2], "wb") as file:
            file.truncate(content) if isinstance(content := make(), int) else file.write(content)
    done = subprocess.run(
        [sys.executable, "-m", "tests.data.reading", *(case.replace(":", f":{tmp_path}/") for case in CASES)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},  # the others reserve addresses by the GiB
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for (case, (_, outcome)), line in zip(CASES.items(), done.stdout.splitlines(), strict=True):
        assert outcome in line, case
        assert len(line) < 1000, case


def test_json_may_nest_up_to_its_limit(tmp_path):
    def nested(levels):
        return '{"text": "[[[", "label": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    assert len(read("table", tmp_path / "a.jsonl", nested(100))) == 1
    with pytest.raises(UserError, match="100 levels"):
        read("table", tmp_path / "a.jsonl", nested(101))


def test_large_files_that_expand_as_text_does_are_read(tmp_path):
    lines = [random.Random(seed).randbytes(200).hex() * 50 for seed in range(1000)]
    assert sum(map(len, lines)) > opening.FREE_BYTES
    assert [row["text"] for row in read("text", tmp_path / "a.zst", zstd("\n".join(lines).encode(), 1))] == lines
    assert [row["text"] for row in read("table", tmp_path / "a.parquet", parquet(lines))] == lines


def test_the_limit_on_a_whole_file_counts_decompressed_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "MAX_WHOLE_BYTES", 1000)
    with pytest.raises(UserError, match="read whole is limited"):
        read("questions", tmp_path / "a.json.gz", gzip.compress(b'{"data": []}' + b" " * 1000))
