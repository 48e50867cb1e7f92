import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayjobs.data.blocks import Notes, good_rows
from rayjobs.data.readers.squad import Questions
from rayjobs.data.readers.tables import TableSource
from rayjobs.errors import UserError

CONTEXT = "Zoë saw Rome, then Rome again."
ROW = {"id": "a", "question": "Where?", "context": CONTEXT, "answers": ["Rome"], "span": (19, 23)}
QA = {"id": "a", "question": "Where?", "answers": [{"text": "Rome", "answer_start": 19}]}


def squad(*qas):
    document = {"data": [{"paragraphs": [{"context": CONTEXT, "qas": qas}]}]}
    return json.dumps(document, indent=1, ensure_ascii=False)


@pytest.fixture
def read(tmp_path):
    def read(name, content=None, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        source = TableSource(name="s", **settings)
        reader = Questions([str(tmp_path / name)], source)
        return [row for piece in reader.pieces() for _, row in good_rows(reader.read(piece), piece, source, Notes())]

    return read


def test_bom_and_crlf_change_nothing(read):
    assert read("a.json", squad(QA)) == read("b.json", "\ufeff" + squad(QA).replace("\n", "\r\n")) == [ROW]


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_an_invalid_byte_is_located(read, mark):
    with pytest.raises(UserError, match=r"a\.json:3: byte 0xe9 is not UTF-8"):
        read("a.json", mark + b'{\n"data": [],\n"\xe9": 1}')


def test_every_format_gives_the_same_record(read, tmp_path):
    detected = [{"text": "rome", "char_spans": [[19, 22]]}]
    mrqa = {"context": CONTEXT, "qas": [{"qid": "a", "question": "Where?", "answers": ["Rome"]}]}
    mrqa["qas"][0]["detected_answers"] = detected
    flat = QA | {"context": CONTEXT, "answers": {"text": ["Rome"], "answer_start": [19]}}
    pq.write_table(pa.Table.from_pylist([flat]), tmp_path / "a.parquet")
    assert read("mrqa.jsonl", '{"header": {"dataset": "x"}}\n' + json.dumps(mrqa)) == [ROW]
    assert read("flat.jsonl", json.dumps(flat)) == read("a.parquet") == [ROW]
    table = f"ID;Q;Context;Answer;Answer start\na;Where?;{CONTEXT};Rome;19\n"
    assert read("a.csv", table, columns={"question": "q"}) == [ROW]


@pytest.mark.parametrize(
    ("change", "answers", "span"),
    [
        ({"is_impossible": True}, [], None),
        ({"answers": []}, [], None),
        ({"answers": [{"text": "Rome", "answer_start": 18}]}, ["Rome"], None),
        ({"answers": [{"text": "gain", "answer_start": -5}]}, ["gain"], None),
        ({"answers": [{"text": " Rome", "answer_start": 7}]}, [" Rome"], (8, 12)),
        ({"answers": [{"text": "saw", "answer_start": 0}, *QA["answers"]]}, ["saw", "Rome"], (19, 23)),
        ({"answers": ["Rome"]}, ["Rome"], (8, 12)),
    ],
)
def test_answers_and_their_span(read, change, answers, span):
    assert read("a.json", squad(QA | change)) == [ROW | {"answers": answers, "span": span}]


def test_a_question_without_an_answer_entry_is_unanswerable_only_if_it_says_so(read):
    bare = {"id": "a", "question": "Where?"}
    impossible, unlabelled = read("a.json", squad(bare | {"is_impossible": True}, bare))
    assert impossible["answers"] == []
    assert "answers" not in unlabelled


@pytest.mark.parametrize(
    "change", [{"question": None}, {"answers": [{"text": "Rome"}]}, {"answers": "Rome"}, {"answers": [{"text": 4}]}]
)
def test_a_broken_question_is_named(read, change):
    with pytest.raises(UserError, match=r"a\.json:2: question b "):
        read("a.json", squad(QA, QA | {"id": "b"} | change))
    assert read("a.json", skip_malformed=True) == [ROW]


@pytest.mark.parametrize(
    ("content", "message"),
    [("{\n\n,", r"a\.json:3: not valid JSON"), ("{}\n{}", "format=jsonl"), ("[]", "not SQuAD JSON")],
)
def test_a_broken_file_is_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read("a.json", content, skip_malformed=True)
