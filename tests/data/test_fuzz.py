"""Any input gives records or a `UserError`. For a longer campaign, set FUZZ_EXAMPLES."""

import contextlib
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayjobs.config.document import Document, plain, to_yaml
from rayjobs.config.loading import flattened, load_config
from rayjobs.errors import UserError
from rayjobs.models.chaincoder.readers import problem_of
from tests.data.reading import read
from tests.data.test_variations import CSV, MRQA, QUESTION, RECORDINGS, TABLES, saved

fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=int(os.environ.get("FUZZ_EXAMPLES", 50)))

SIGNS = [
    *"\"',;\t|\n\r \0\\[]{}:-#&*!?%~.=\ufeff\u2028é²",
    '""',
    "\r\n",
    "\\ud83d",
    "\\UFFFFFFFF",
    "1e999",
    "<<: ",
    "*a",
]
PIECES = st.sampled_from([*(sign.encode() for sign in SIGNS), b"\xff", b"", b"null", b"9" * 400])
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.sampled_from([*SIGNS, "", 10**400]))
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "type", "0"]), inner)
)

QA = {"id": "a", "question": "q", "answers": [{"text": "b", "answer_start": 2}], "is_impossible": False}
SAMPLE = {"time": 0, "acc_x": 1, "acc_y": 2, "acc_z": 9, "label": "a", "subject": 1}
OBJECTS = {
    "table:a.jsonl": [{"text": "a", "label": 1}],
    "questions:a.json": [{"data": [{"paragraphs": [{"context": "a b", "qas": [QA]}]}]}],
    "questions:a.jsonl": [
        {"context": "b aa b", "qas": [MRQA]},
        {"context": "a b", "question": "q", "answers": {"text": ["b"], "answer_start": [2]}},
    ],
    "problems:a.jsonl": [{"question": "q", "solutions": '["1"]', "input_output": {"inputs": [["1"]], "outputs": [1]}}],
    "recording:a.jsonl": [SAMPLE | {"time": step / 10} for step in range(3)],
}
FILES = {
    **{case: "\n".join(map(json.dumps, objects)).encode() for case, objects in OBJECTS.items()},
    "table:a.csv": CSV,
    "table:a.tsv": TABLES["pandas.tsv"].encode(),
    "table:a.csv.gz": TABLES["A.CSV.GZ"],
    "table:a.parquet": TABLES["categories.parquet"],
    "questions:a.csv": f"{QUESTION}q,a b,b,2,no\n".encode(),
    "recording:a.csv": RECORDINGS["german.csv"].encode(),
    "arrays:a.npy": saved([[1, 2]]),
}
CONFIG = b"""
task: {type: lm, vocab: {size: 9}}
sources:
  a: &a {train: [a.txt], ratio: {shape: linear, start: 1, end: 2, over: 9}}
  b: {<<: *a, valid: "b.txt"}
curriculum:
  length: {shape: triangle, amplitude: 64, period: 200}
optimizer: {lr: 1e-3, betas: [0.9, 0.98], each: {critic: {clip: 3}}}
schedule: cosine
resources: {workers: [1, 2]}
batch: {lanes: 2}
train:
  steps: 5
search: {space: {optimizer.lr: {loguniform: [1e-5, 1e-2]}, seed: {choice: [1, 2]}}}
"""


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.sampled_from(range(len(content) + 1)))
        content = content[:at] + draw(PIECES) + content[at + draw(st.sampled_from([0, 1, 1, 2, 9])) :]
    return content


@st.composite
def changed(draw, value):
    """`value` with one part, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or not draw(st.integers(0, 7)):
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(changed(value[key]))
    if not draw(st.integers(0, 9)):
        del copy[key]
    return copy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def survives(case, folder, content, **keys):
    kind, name = case.split(":")
    with contextlib.suppress(UserError):
        for row in read(kind, folder / name, content, **keys):
            assert isinstance(row, dict)
            if row.get("span"):
                assert 0 <= row["span"][0] < row["span"][1] <= len(row["context"])
            if kind == "problems":
                with contextlib.suppress(ValueError):
                    problem_of(row)


@pytest.mark.parametrize("case", FILES)
@fuzz
@given(st.data(), st.booleans())
def test_damaged_files(folder, case, data, skip):
    survives(case, folder, data.draw(damaged(FILES[case])), skip_malformed=skip)


@pytest.mark.parametrize("case", OBJECTS)
@fuzz
@given(st.data())
def test_json_of_another_shape(folder, case, data):
    lines = [json.dumps(data.draw(st.just(each) | changed(each))) for each in OBJECTS[case]]
    survives(case, folder, "\n".join(lines), skip_malformed=True)


@fuzz
@given(st.lists(PIECES).map(b"".join), st.sampled_from(["table:a.csv", "table:a.tsv"]))
def test_tables_without_a_header(folder, content, case):
    survives(case, folder, content, names=["text", "label"], skip_malformed=True)


@fuzz
@given(damaged(b"1\n2\n3\n4\n"), damaged(b"1\n2\n3\n4\n"))
def test_pairs_keep_to_their_lines(folder, left, right):
    (folder / "pair.a").write_bytes(left)
    (folder / "pair.b").write_bytes(right)
    with contextlib.suppress(UserError):
        rows = read("pairs", folder / "pair.*", skip_malformed=True)
        sides = [side.split(b"\n") if b"\n" in side[:-1] else side.splitlines() for side in (left, right)]
        lines = [[line.decode(errors="replace").rstrip("\r").removeprefix("\ufeff") for line in side] for side in sides]
        assert {(row["src"], row["tgt"]) for row in rows} <= set(zip(*lines, strict=False))


@fuzz
@given(damaged(CONFIG))
def test_damaged_yaml(folder, content):
    (folder / "c.yaml").write_bytes(content)
    with contextlib.suppress(UserError):
        values = plain(Document.read(str(folder / "c.yaml")).values)
        assert plain(Document.read("again", to_yaml(values).encode()).values) == values
        load_config(folder / "c.yaml")


@fuzz
@given(st.data())
def test_configs_of_another_shape(folder, data):
    (folder / "c.yaml").write_text(json.dumps(data.draw(changed(plain(Document.read("c", CONFIG).values)))))
    with contextlib.suppress(UserError):
        assert load_config(folder / "c.yaml").sources


@pytest.fixture(scope="module")
def keys(folder):
    (folder / "base.yaml").write_bytes(CONFIG)
    leaves = [key.split(".") for key in flattened(load_config(folder / "base.yaml").model_dump())]
    return sorted({".".join(leaf[:end]) for leaf in leaves for end in (1, 2, 3, 4)})


@fuzz
@given(st.data())
def test_overrides(folder, keys, data):
    key = st.tuples(st.sampled_from(keys), st.sampled_from(["", "", "", ".", ".0", ".²", ".type", " "])).map("".join)
    value = VALUES.map(json.dumps) | st.lists(st.sampled_from(SIGNS), max_size=4).map("".join)
    overrides = data.draw(st.lists(st.tuples(key, value).map("=".join), min_size=1, max_size=2))
    with contextlib.suppress(UserError):
        assert load_config(folder / "base.yaml", overrides).sources
