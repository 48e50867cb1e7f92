"""Parallel corpora: reading, filtering and teacher forcing."""

import gzip
import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayjobs.data import pairs
from rayjobs.data.blocks import Block, Notes, good_rows
from rayjobs.data.files import Files
from rayjobs.data.readers import pairs as reading
from rayjobs.data.readers.pairs import PairSource, pair_reader
from rayjobs.data.readers.text import where
from rayjobs.data.records import Records
from rayjobs.data.vocabulary import BOS, EOS, VocabSettings, Vocabulary
from rayjobs.errors import UserError

SOURCES = [f"source {number}" for number in range(1, 7)]
TARGETS = [f"target {number}" for number in range(1, 7)]


def rows_of(sources, targets):
    return [{"src": source, "tgt": target} for source, target in zip(sources, targets, strict=True)]


def write(path, lines, end="\n", last=True, encoding="utf-8"):
    path.write_bytes((end.join(lines) + end * last).encode(encoding))
    return str(path)


def read(paths, split="train", **keys):
    """The rows, and where the skipped ones are."""
    source, notes = PairSource(name="corpus", **keys), Notes()
    reader = pair_reader(Files(paths, "sources.corpus.train"), source, split)
    rows = [row for piece in reader.pieces() for _, row in good_rows(reader.read(piece), piece, source, notes)]
    return rows, {
        reason: [int(where(piece, line).rpartition(":")[2]) for piece, line, _ in examples]
        for (_, reason), examples in notes.examples.items()
    }


@pytest.mark.parametrize("odd", ["\u2028", "\u2029", "\x85", "\v", "\x1c", "\r"])
@pytest.mark.parametrize("saved", [{}, {"end": "\r\n"}, {"last": False}, {"encoding": "utf-8-sig"}])
def test_only_a_line_feed_ends_a_line(tmp_path, odd, saved):
    sources, targets = SOURCES.copy(), TARGETS.copy()
    sources[1], targets[4] = f"source{odd}2", "target\f5"
    paths = {"src": write(tmp_path / "a", sources, **saved), "tgt": write(tmp_path / "b", targets)}
    assert read(paths) == (rows_of(sources, targets), {})


def test_a_blank_side_skips_its_pair_and_shifts_nothing(tmp_path):
    sources, targets = SOURCES.copy(), TARGETS.copy()
    sources[1], targets[3] = "", " \t"
    rows, skipped = read({"src": write(tmp_path / "a", sources), "tgt": write(tmp_path / "b", targets)})
    assert rows == [{"src": f"source {number}", "tgt": f"target {number}"} for number in (1, 3, 5, 6)]
    assert skipped == {"blank source": [2], "blank target": [4]}


def test_blank_lines_after_the_end_of_one_file_are_harmless(tmp_path):
    rows, _ = read({"src": write(tmp_path / "a", SOURCES), "tgt": write(tmp_path / "b", [*TARGETS, "", ""])})
    assert rows == rows_of(SOURCES, TARGETS)


def test_unequal_shards_are_refused_though_their_totals_agree(tmp_path):
    for name, lines in {"1.en": SOURCES[:5], "1.de": TARGETS[:4], "2.en": SOURCES[:4], "2.de": TARGETS[:5]}.items():
        write(tmp_path / name, lines)
    with pytest.raises(UserError, match=r"1\.en has 5 lines but .*1\.de has 4"):
        read({"src": f"{tmp_path}/*.en", "tgt": f"{tmp_path}/*.de"})
    with pytest.raises(UserError, match=r"2\.en has 4 lines but .*2\.de has 5"):
        read({"src": f"{tmp_path}/2.en", "tgt": f"{tmp_path}/2.de"})
    with pytest.raises(UserError, match="src has 2 files and tgt has 1"):
        read({"src": f"{tmp_path}/*.en", "tgt": f"{tmp_path}/1.de"})


def test_shards_pair_up_by_number_compressed_or_not(tmp_path):
    for number in (10, 2, 1):
        write(tmp_path / f"{number}.en", [f"s{number}"])
        (tmp_path / f"{number:02}.de.gz").write_bytes(gzip.compress(f"t{number}\n".encode()))
    rows, _ = read({"src": f"{tmp_path}/*.en", "tgt": f"{tmp_path}/*.de.gz"})
    assert rows == rows_of(["s1", "s2", "s10"], ["t1", "t2", "t10"])


def test_large_files_split_into_pieces_that_stay_aligned(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1500)
    sources, targets = [f"é{n}" * (n % 5 + 1) for n in range(700)], [f"t{n}" * (n % 7 + 1) for n in range(700)]
    targets[640] = ""
    paths = {"src": write(tmp_path / "a", sources, end="\r\n"), "tgt": write(tmp_path / "b", targets, last=False)}
    assert len(reading.LinePairs([paths["src"]], [paths["tgt"]]).pieces()) > 5
    assert read(paths) == ([row for row in rows_of(sources, targets) if row["tgt"]], {"blank target": [641]})


def test_a_bad_byte_names_its_file_and_line_and_skipping_it_shifts_nothing(tmp_path):
    targets = [*TARGETS[:2], "größer", *TARGETS[3:]]
    paths = {"src": write(tmp_path / "a", SOURCES), "tgt": write(tmp_path / "b", targets, encoding="latin-1")}
    with pytest.raises(UserError, match=r"a:3: on the same line of .*/b, byte 0xf6 is not UTF-8"):
        read(paths)
    kept = [row for row in rows_of(SOURCES, TARGETS) if row["src"] != "source 3"]
    assert read(paths, skip_malformed=True) == (kept, {"malformed": [3]})
    with pytest.raises(UserError, match=r"b:1: .*UTF-8"):
        read(paths | {"tgt": write(tmp_path / "b", TARGETS, encoding="utf-16")})


def test_tables_give_the_same_pairs(tmp_path):
    expected = rows_of(SOURCES, TARGETS), {}
    lines = [f"{source}\t{target}" for source, target in zip(SOURCES, TARGETS, strict=True)]
    assert read(write(tmp_path / "a.en-de", lines), format="tsv", names=["src", "tgt"]) == expected
    assert read(write(tmp_path / "a.csv", ["src,tgt", *(line.replace("\t", ",") for line in lines)])) == expected
    assert read(write(tmp_path / "a.jsonl", map(json.dumps, expected[0]))) == expected
    pq.write_table(pa.table({"de": TARGETS, "en": SOURCES}), tmp_path / "a.parquet")
    assert read(f"{tmp_path}/a.parquet", columns={"src": "en", "tgt": "de"}) == expected
    with pytest.raises(UserError, match=r"\{src: FILES, tgt: FILES\}"):
        read(f"{tmp_path}/a.en-de")


def test_prediction_reads_sources_alone_and_keeps_blank_lines(tmp_path):
    for file in (write(tmp_path / "a.txt", ["x", "", "y"]), write(tmp_path / "a.csv", ["id,src", "1,x", "2,", "3,y"])):
        assert pairs.source_texts(Block(PairSource(), "predict", read(file, "predict")[0])) == ["x", "", "y"]
    with pytest.raises(UserError, match=r"record 1 .* 'src'"):
        pairs.source_texts(Block(PairSource(), "predict", [{"sentence": "x"}]))


def test_word_counts_are_kept_by_side_and_add_up():
    survey = pairs.count_pair_words(Block(PairSource(), "train", rows_of(["A b", "a"], ["b", "c"])), lower=True)
    assert pairs.side_counts([survey], "src") == {"a": 2, "b": 1}
    assert pairs.side_counts([survey, survey], "src", "tgt") == {"a": 4, "b": 4, "c": 2}


SENTENCE = st.lists(st.sampled_from(["one", "two", "three"]), max_size=8)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1), st.none() | st.integers(2, 7), st.integers(1, 2))
def test_pairs_are_truncated_by_tokens_then_filtered_and_all_counted(written, truncate, least):
    words = Vocabulary.fit(Counter(["one", "two", "three"]), VocabSettings())
    block = Block(PairSource(), "train", [{"src": " ".join(src), "tgt": " ".join(tgt)} for src, tgt in written])
    limits = pairs.PairLimits(max_length=5, min_length=least, truncate=truncate)
    records = Records.of(pairs.encode_pairs(block, words.encode, words.encode, limits, keep_text=True))
    kept = [pair for pair in written if all(least <= len(side[:truncate]) <= 5 for side in pair)]
    for index, side in enumerate(("src", "tgt")):
        assert [words.decode(ids).split() for ids in records.values(side)] == [pair[index][:truncate] for pair in kept]
    assert records.values("reference") == [" ".join(tgt) for _, tgt in kept]
    assert pairs.pair_lengths(records).tolist() == [max(len(s[:truncate]) + 2, len(t[:truncate]) + 1) for s, t in kept]
    noted = Counter(kind for kind, _ in block.notes.counts.elements())
    assert noted["skipped"] == len(written) - len(kept)
    assert noted["cut"] == sum(any(side != side[:truncate] for side in pair) for pair in kept)


def test_teacher_forcing_marks_each_target():
    forced = pairs.teacher_forced(np.array([7, 8, 9]), np.array([2, 0, 1]))
    assert [each.tolist() for each in forced] == [[BOS, 7, 8, BOS, BOS, 9], [7, 8, EOS, EOS, 9, EOS], [3, 1, 2]]
