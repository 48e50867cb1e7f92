import csv
import gzip
import io
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayjobs.data.blocks import Notes, good_rows
from rayjobs.data.readers import parquet, text
from rayjobs.data.readers.tables import Table, TableSource
from rayjobs.errors import UserError

ROWS = [{"text": "café, noir", "label": "1"}, {"text": "line\u2028two", "label": "0"}, {"text": "c", "label": "1"}]
FILES = {
    "a.tsv": "text\tlabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in ROWS),
    "a.csv": "text,label\n" + "".join(f'"{row["text"]}",{row["label"]}\n' for row in ROWS),
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, optional=(), **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source, notes = TableSource(name="s", **settings), Notes()
        reader = Table([str(tmp_path / name)], source, ("text", "label"), optional, text=("text",))
        reader = pickle.loads(pickle.dumps(reader))
        rows = [row for piece in reader.pieces() for _, row in good_rows(reader.read(piece), piece, source, notes)]
        read.skipped = {reason: [line for _, line, _ in found] for (_, reason), found in notes.examples.items()}
        read.pieces = len(reader.pieces())
        return rows

    return read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_bom_and_crlf_change_nothing(read, name, mark, end):
    content = mark + FILES[name].replace("\n", end)
    assert read(name, content) == ROWS
    assert read(name + ".gz", gzip.compress(content.encode())) == ROWS


@pytest.mark.parametrize("name", FILES)
def test_an_invalid_byte_is_located(read, name):
    lines = FILES[name].encode().split(b"\n")
    lines[2] = lines[2][:3] + b"\xff" + lines[2][3:]
    with pytest.raises(UserError, match=rf"{name}:3: byte 0xff is not UTF-8"):
        read(name, b"\n".join(lines))
    assert len(read(name, skip_malformed=True)) == 2


def test_a_tsv_keeps_an_unclosed_quote(read):
    texts = ["one", '"two', "three", 'fo"ur', "five"]
    assert [row["text"] for row in read("a.tsv", "text\tlabel\n" + "".join(f"{t}\t1\n" for t in texts))] == texts


def test_csv_fields_are_whole(read):
    rows = read("a.csv", 'text,label\r\n"a, b",1\r\n"c\r\n\r\nd ""e""",0\r\n')
    assert [row["text"] for row in rows] == ["a, b", 'c\n\nd "e"']


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.tsv", "text\tlabel\na\t1\nb\t0\tsurplus\nc\t1\n", "3 fields, not 2"),
        ("a.tsv", "text\tlabel\na\t1\nb\nc\t1\n", "1 fields, not 2"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "quotes do not pair up"),
        ("a.csv", 'text,label\na,1\n"b,0\n"c",1\n', "quotes do not pair up"),
        *[
            ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "c", "label": 1}\n' + last, problem)
            for last, problem in [
                ('{"text": "b', "not valid JSON"),
                ('{"txt": "b", "label": 1}', "no 'text'. Did you mean 'txt'"),
                ('{"text": null, "label": 1}', "null"),
                ('{"text": 5, "label": 1}', "should be text"),
                ('{"text": "\\ud83d", "label": 1}', "half of a character"),
                ("[1]", "JSON object"),
            ]
        ],
    ],
)
def test_a_bad_row_stops_or_is_counted(read, name, content, problem):
    with pytest.raises(UserError, match=rf"{name}:3: .*{problem}.*skip_malformed"):
        read(name, content)
    assert [row["text"] for row in read(name, skip_malformed=True)] == ["a", "c"]
    assert read.skipped == {"malformed": [3]}


def test_a_spreadsheet_export(read):
    content = "Reviews, 2024;;\n;;\n Label ;TEXT;\n1;a, b;\n;;\nLabel;TEXT;\n0;c;\n"
    assert read("a.csv", content) == [{"text": "a, b", "label": "1"}, {"text": "c", "label": "0"}]
    assert read.skipped == {"line above the header": [1, 2], "blank line": [5], "repeated header": [6]}


def test_a_tsv_with_a_quoted_header_has_quoted_cells(read):
    assert read("a.tsv", '"text"\t"label"\n"a ""b"""\t"1"\n') == [{"text": 'a "b"', "label": "1"}]


def test_columns_and_files_without_a_header(read):
    expected = [{"text": "q", "label": "1", "pair": "p"}]
    assert read("a.txt", "1\tq\tp\n", ["pair"], format="tsv", names=["label", "text", "pair"]) == expected
    assert read("a.csv", "1;q;p\n", ["pair"], names=["label", "text", "pair"]) == expected
    assert read("b.csv", "id,y,text,b\n7,1,q,p\n", ["pair"], columns={"label": "y", "pair": "b"}) == expected


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.tsv", "texts\tlabel\na\t1\n", {}, r"a.tsv:1: .* no column 'text'. Did you mean 'texts'"),
        ("a.tsv", "1\ta\n", {}, "sources.s.names"),
        ("a.tsv", "text,label\n", {}, "format=csv"),
        ("a.tsv", "text\tlabel\n", {"columns": {"pair": "other"}}, "no column 'other'"),
        ("a.tsv", "a\t1\n", {"names": ["text", "y"]}, "names has no 'label'"),
        ("a.csv", "text,label,text\n", {}, "two columns called 'text'"),
        ("a.csv", "text,label\n".encode("utf-16"), {}, "save the file as UTF-8"),
        ("a.dat", "", {}, "sources.s.format"),
        ("a.json", '[{"text": "a"}]', {}, "not JSON Lines"),
        ("a.parquet", "text,label\n", {}, "as Parquet"),
    ],
)
def test_a_fault_of_the_whole_file_is_never_skipped(read, name, content, settings, message):
    with pytest.raises(UserError, match=message):
        read(name, content, ["pair"], skip_malformed=True, **settings)


def test_what_the_csv_module_writes_is_read_back(read):
    rng = random.Random(0)
    rows = [{"text": "x" + "".join(rng.choices('a,;"\n\t é', k=9)), "label": str(i)} for i in range(200)]
    for separator in ",;\t":
        writer = csv.DictWriter(buffer := io.StringIO(), ["text", "label"], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
        assert read("a.csv", buffer.getvalue()) == rows


def test_large_files_split_into_pieces_that_hold_each_row_once(read, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 100)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 100)
    rows = [{"text": f"row {i}", "label": str(i)} for i in range(60)]
    pq.write_table(pa.Table.from_pylist([row | {"more": 1} for row in rows]), tmp_path / "a.parquet", row_group_size=7)
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"row {i}\t{i}\n" for i in range(60)))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("a.parquet", "a.tsv", "a.jsonl"):
        assert read(name) == rows
        assert read.pieces > 3
    rows[40]["text"] = None
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=7)
    with pytest.raises(UserError, match=r"a\.parquet:41: its 'text' is null"):
        read("a.parquet")
