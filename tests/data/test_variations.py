"""Files as people and their tools save them give the clean file's records, or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rayjobs.errors import UserError
from tests.data.reading import read

ROWS = [{"text": 'a "fine" day', "label": "pos"}, {"text": "café, noir", "label": "neg"}, {"text": "c", "label": "pos"}]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False).encode()
BODY = CSV.partition(b"\n")[2]
TABLES = {
    "cr.csv": CSV.replace(b"\n", b"\r"),
    "cr-then-lf.csv": CSV.replace(b"\n", b"\r") + b"\n",
    "cr.jsonl": FRAME.to_json(orient="records", lines=True).replace("\n", "\r"),
    "index.csv": FRAME.to_csv(),
    "pandas.tsv": FRAME.to_csv(sep="\t"),
    "savetxt.csv": b"# " + CSV,
    "sep.csv": "sep=;\n" + FRAME.to_csv(sep=";"),
    "spaced.csv": 'text, label\n"a ""fine"" day", pos\n"café, noir", "neg"\nc, pos\n',
    "wide-letters.csv": "ｔｅｘｔ,Label\n".encode() + BODY,
    "joined.csv": CSV + b"Text,Label\n",
    "A.CSV": CSV,
    "A.CSV.GZ": gzip.compress(CSV),
    "a.csv.bz2": bz2.compress(CSV),
    "a.csv.xz": lzma.compress(CSV),
    "a.csv.zst": pa.compress(CSV[:9], "zstd", asbytes=True) + pa.compress(CSV[9:], "zstd", asbytes=True),
    "a.csv.zstd": pa.compress(CSV, "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    **dict.fromkeys(["-a.csv", " my data (1).csv", "a[1].csv", "a*?{b}.csv", "données 数据.csv", "a%20#b.csv"], CSV),
    "index.parquet": FRAME.set_index(pd.Index([7, 3, 5])).to_parquet(),
    "named-index.parquet": FRAME.set_index("label").to_parquet(),
    "categories.parquet": FRAME.astype("category").to_parquet(),
    "nulls-elsewhere.parquet": FRAME.assign(weight=[1.5, None, np.nan]).to_parquet(),
    "capitals.PARQUET": FRAME.rename(columns=str.title).to_parquet(compression="zstd", row_group_size=1),
    "inside.parquet.gz": FRAME.to_parquet(compression="gzip"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_saved(tmp_path, name):
    assert read("table", tmp_path / name, TABLES[name]) == ROWS


def test_without_a_header_the_separator_is_the_one_that_fits_most_rows(tmp_path):
    rows = read("table", tmp_path / "a.csv", "a, b;1\nc;0\n", names=["text", "label"])
    assert rows == [{"text": "a, b", "label": "1"}, {"text": "c", "label": "0"}]


def test_quotes_in_a_tsv_are_otherwise_text(tmp_path):
    texts = ['"Hello."', '"a" and "b"', '""', '""a""', 'a ""b""', '"""']
    rows = read("table", tmp_path / "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert [row["text"] for row in rows] == texts


def test_cr_line_ends_on_one_side_of_a_pair(tmp_path):
    (tmp_path / "a").write_text("".join(f"s{n}\r" for n in range(200)))
    (tmp_path / "b").write_text("".join(f"t{n}\n" for n in range(200)))
    assert read("pairs", tmp_path) == [{"src": f"s{n}", "tgt": f"t{n}"} for n in range(200)]


@pytest.mark.parametrize(
    "litter",
    [
        *["._a.txt", ".DS_Store", "__MACOSX/a.txt", ".ipynb_checkpoints/a.txt", "Icon\r", "_SUCCESS", "_metadata"],
        *["a.txt~", "#a.txt#", "~$a.txt", "Thumbs.db", "desktop.ini", "a.txt:Zone.Identifier", "_committed_12"],
    ],
)
def test_litter_in_a_folder_is_left_out(tmp_path, litter):
    (folder := tmp_path / "run [1]" / litter).parent.mkdir(parents=True)
    folder.write_text("litter")
    (tmp_path / "run [1]/a.txt").write_text("data")
    for pattern in ("", "*", "**"):
        assert read("text", tmp_path / "run [1]" / pattern) == [{"text": "data"}]


def test_a_name_that_is_not_utf8_is_reported(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.txt")).write_text("data")
    with pytest.raises(UserError, match="not UTF-8"):
        read("text", tmp_path)


def saved(*arrays, save=np.save):
    stream = io.BytesIO()
    for array in arrays:
        save(stream, array)
    return stream.getvalue()


QUESTION = "question,context,answer,answer_start,is_impossible\n"
FAULTS = {
    "utf16.txt": ("text", "a\nb\n".encode("utf-16"), "UTF-16"),
    "gzip.txt": ("text", gzip.compress(b"a\n"), "is compressed"),
    "book.xlsx": ("text", saved(np.zeros(1), save=np.savez), "workbook"),
    "parquet.txt": ("text", FRAME.to_parquet(), "is Parquet"),
    "pointer.txt": ("text", "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "plain.txt.gz": ("text", "one\ntwo\n", "cannot read"),
    "cut.txt.zst": ("text", pa.compress(CSV, "zstd", asbytes=True)[:-5], "cannot read"),
    "cut.txt.xz": ("text", lzma.compress(CSV)[:-20], "cannot read"),
    "twice.csv": ("table", "Text,TEXT,label\na,b,1\n", "two columns"),
    "late.csv": ("table", b"\n" * 20 + CSV, "no header in its first 20 lines"),
    "multiline.tsv": ("table", 'label\ttext\n1\t"a\nb"\n', "format to csv"),
    "null.parquet": ("table", FRAME.assign(label=["a", None, "b"]).to_parquet(), ":2: its 'label' is null"),
    "nan.parquet": ("table", FRAME.assign(label=[1, np.nan, 0]).to_parquet(), ":2: its 'label' is null"),
    "bytes.parquet": ("table", FRAME.assign(text=[b"a"] * 3).to_parquet(), "should be text"),
    "thousands.csv": ("questions", QUESTION + "q,a b,b,1.219,\n", "whole number"),
    "german.csv": ("questions", QUESTION + "q,a b,b,2,WAHR\n", "true or false"),
    "objects.npy": ("arrays", saved(np.array([[1], [2, 3]], object)), "Object arrays"),
    "records.npy": ("arrays", saved(np.zeros(2, [("x", "f4")])), "array of numbers"),
    "archive.npy": ("arrays", saved(np.zeros(2), save=np.savez), "numpy.save"),
    "appended.npy": ("arrays", saved(np.zeros(2), np.ones(2)), "after its first array"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_cannot_be_read_names_its_cause(tmp_path, name):
    kind, content, cause = FAULTS[name]
    with pytest.raises(UserError, match=cause):
        read(kind, tmp_path / name, content)


@pytest.mark.parametrize("dtype", ["<f8", ">f4", ">i2", "f2", "u1", np.longdouble])
def test_arrays_arrive_in_a_form_that_a_shard_can_hold(tmp_path, dtype):
    rows = read("arrays", tmp_path / "A.NPY", saved(np.arange(6).reshape(2, 3).astype(dtype, order="F")))
    assert [pa.array(row["x"]).to_pylist() for row in rows] == [[0, 1, 2], [3, 4, 5]]


MRQA = {"question": "q", "answers": ["b"], "detected_answers": [{"text": "b", "char_spans": [["5", 5.0]]}]}
QUESTIONS = {
    "leading-space.csv": (QUESTION + "q, b a b,b,5.0,no\n", (5, 6)),
    "camel-case.csv": ("Question,Context,Answer,answerStart\nq,b aa b,b,5\n", (5, 6)),
    "yes.csv": (QUESTION + "q,a b,b,2, Yes\n", None),
    "mrqa.jsonl": (json.dumps({"context": "b aa b", "qas": [MRQA]}), (5, 6)),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_questions_as_saved(tmp_path, name):
    content, span = QUESTIONS[name]
    [row] = read("questions", tmp_path / name, content)
    assert (row["answers"], row["span"]) == (["b"] if span else [], span)


SAMPLES = pd.DataFrame({"time": [0, 0.1, 0.2, 0.3], "acc_x": [0.5, -1.5, 2, 3], "acc_y": 0.0, "acc_z": 9.5})
ELAPSED = pd.to_timedelta(SAMPLES.time, unit="s")
RECORDINGS = {
    "german.csv": SAMPLES.to_csv(sep=";", decimal=","),
    "hyphens.csv": SAMPLES.rename(columns=lambda name: name.upper().replace("_", "-")).to_csv(),
    "float32.parquet": SAMPLES.astype("f4").to_parquet(),
    "elapsed.parquet": SAMPLES.assign(time=ELAPSED).to_parquet(),
    "dates.parquet": SAMPLES.assign(time=pd.Timestamp("2024-03-04", tz="CET") + ELAPSED).set_index("time").to_parquet(),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings_as_saved(tmp_path, name):
    rows = read("recording", tmp_path / name, RECORDINGS[name])
    assert [row["signal"][:, 0].round(5).tolist() for row in rows] == [[0.5, -1.5], [2, 3]]


def test_a_first_sample_without_a_time_does_not_hide_the_time_column(tmp_path):
    content = SAMPLES.assign(time=[None, 0.1, 0.2, 0.3]).to_parquet()
    with pytest.raises(UserError, match=":1: it has no time"):
        read("recording", tmp_path / "a.parquet", content, rate=10)
    rows = read("recording", tmp_path / "a.parquet", rate=50, skip_malformed=True)
    assert [row["signal"][:, 0].tolist() for row in rows] == [[-1.5, 2], [2, 3]]
