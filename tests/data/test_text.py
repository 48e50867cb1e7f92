import gzip

import pyarrow as pa
import pytest

from rayjobs.data.files import expand
from rayjobs.data.readers import text
from rayjobs.data.readers.base import Malformed, Piece, Skipped
from rayjobs.data.readers.text import TextLines, where
from rayjobs.errors import UserError

LINES = ["one", "two\u2028halves", "form\x0cfeed", "caf\u00e9"]
CLEAN = "\n".join(LINES).encode() + b"\n"


def read(*files):
    reader = TextLines([str(file) for file in files])
    return [(where(piece, line), item) for piece in reader.pieces() for line, item in reader.read(piece)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", CLEAN[:-1]),
        ("a.txt", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n")),
        ("a.txt.gz", gzip.compress(CLEAN[:4]) + gzip.compress(CLEAN[4:])),
        ("a.zst", pa.compress(CLEAN, "zstd", asbytes=True)),
        ("my [1] file #2?.txt", CLEAN),
    ],
)
def test_files_as_saved_give_the_clean_lines(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [item["text"] for _, item in read(*expand(str(tmp_path / name), "key"))] == LINES


def test_faults_are_placed(tmp_path):
    (tmp_path / "a").write_bytes(b"good\n \nbad \xff\n")
    items = read(tmp_path / "a")
    assert items[1] == (f"{tmp_path}/a:2", Skipped("blank line"))
    assert items[2][0].endswith("a:3")
    assert isinstance(items[2][1], Malformed)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a", gzip.compress(CLEAN), "it is compressed"), ("a.gz", gzip.compress(CLEAN)[:-9], "cannot read")],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 7, 20])
def test_byte_ranges_hold_each_line_once_under_its_own_number(tmp_path, monkeypatch, piece_bytes):
    (tmp_path / "a").write_bytes(CLEAN * 3)
    whole = read(tmp_path / "a")
    monkeypatch.setattr(text, "PIECE_BYTES", piece_bytes)
    assert read(tmp_path / "a") == whole


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_RECORD_BYTES", 100)
    (tmp_path / "a").write_bytes(b"ok\n" + b"x" * 500)
    with pytest.raises(UserError, match="a:2: a line is limited"):
        list(text.read_lines(Piece(str(tmp_path / "a"), 0)))


def test_globs_and_folders_are_in_natural_order_without_hidden_files(tmp_path):
    for name in ("part-10.txt", "part-2.txt", ".DS_Store", "sub/part-1.txt", "notes.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")

    def names(pattern):
        return [file.removeprefix(f"{tmp_path}/") for file in expand(f"{tmp_path}/{pattern}", "key")]

    assert names("*.txt") == ["part-2.txt", "part-10.txt"]
    assert names("**/*.txt") == ["part-2.txt", "part-10.txt", "sub/part-1.txt"]
    assert names("") == ["notes.md", "part-2.txt", "part-10.txt", "sub/part-1.txt"]
    with pytest.raises(UserError, match=r"Did you mean 'notes\.md'"):
        names("note.md")
