from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayjobs.data.files import Files
from rayjobs.data.readers.base import Malformed, Skipped
from rayjobs.errors import UserError
from rayjobs.models.limu.recordings import resample
from rayjobs.models.limu.settings import CHANNELS, Settings, Source
from rayjobs.models.limu.windows import Windows, deal

UCI = Path(__file__).parents[4] / "shared/data/uci-har"
WHOLE = {"valid": 0, "test": 0}


def items(paths, split="train", source=None, **task):
    settings = Settings(**{"window": 20, "piece": 10, "split": WHOLE} | task)
    paths = {side: str(path) for side, path in paths.items()} if isinstance(paths, dict) else str(paths)
    reader = Windows(Files(paths, "files"), settings, Source(name="s", **source or {}), split)
    return [item for piece in reader.pieces() for item in reader.read(piece)]


def rows(*args, **kwargs):
    return [row for _, row in items(*args, **kwargs) if isinstance(row, dict)]


def signals(*args, **kwargs):
    return np.stack([row["signal"] for row in rows(*args, **kwargs)])


def motion(times):
    return np.sin(np.asarray(times)[:, None] * np.arange(1, 7)) + np.array([9.8, 0, 0, 0, 0, 0])


def table(path, values, **columns):
    columns = dict(zip(CHANNELS, values.T, strict=False)) | columns
    cells = [[each] * len(values) if isinstance(each, str) else each for each in columns.values()]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*cells, strict=True)]))
    return path


def test_50_hz_becomes_20_by_blocks_of_two_and_three():
    assert resample(np.arange(11.0)[:, None], np.arange(11) / 50, 20)[:, 0].tolist() == [0.5, 3, 5.5, 8]


@pytest.mark.parametrize("rate", [12.5, 20, 50, 100, 238])
def test_any_rate_gives_the_same_motion(tmp_path, rate):
    centres = (np.arange(round(2 * rate)) + 0.5) / rate
    times = 1.7e9 + centres + np.random.default_rng(0).uniform(-0.05, 0.05, len(centres)) / rate
    times[[0, -1]] = 1.7e9 + centres[[0, -1]]
    found = signals(table(tmp_path / "a.csv", motion(centres), time=times), source={"rate": 7})
    np.testing.assert_allclose(found.reshape(40, 6), motion((np.arange(40) + 0.5) / 20), atol=0.1)


def test_other_ways_to_save_a_recording_give_the_same_windows(tmp_path):
    times = np.arange(100) / 50
    values = motion(times)
    clean = table(tmp_path / "clean.csv", values, time=times)
    excel = "Trial 1\n\n" + clean.read_text().upper().replace(",", ";").replace(".", ",")
    (tmp_path / "excel.csv").write_text(excel, "utf-8-sig", newline="\r\n")
    moments = [datetime(2024, 1, 1) + timedelta(seconds=each) for each in times]
    pq.write_table(pa.table(dict(zip(CHANNELS, values.T, strict=False), time=moments)), tmp_path / "a.parquet")
    np.save(tmp_path / "a.npy", values)
    other_units = values * np.repeat([1 / 9.80665, 180 / np.pi], 3)
    for file, source in [
        (tmp_path / "excel.csv", {}),
        (tmp_path / "a.parquet", {}),
        (tmp_path / "a.npy", {"rate": 50}),
        (table(tmp_path / "iso.csv", values, timestamp=moments), {}),
        (table(tmp_path / "ms.csv", values, t=times * 1000), {"time_unit": "ms", "columns": {"time": "t"}}),
        (table(tmp_path / "g.csv", other_units), {"rate": 50, "acc_unit": "g", "gyro_unit": "deg/s"}),
    ]:
        for split in ("train", "predict"):
            np.testing.assert_allclose(signals(file, split, source), signals(clean), atol=1e-5, err_msg=file.name)


def test_no_window_crosses_a_change_a_pause_or_a_broken_row(tmp_path):
    times = np.arange(150) / 20 + (np.arange(150) >= 90) * 60
    values = motion(times)
    values[119, 1] = np.nan
    file = table(tmp_path / "a.csv", values, time=times, label=["a"] * 30 + ["b"] * 120, subject=[1] * 60 + [2.0] * 90)
    found = items(file)
    windows = [(line, *row["labels"], row["subject"]) for line, row in found if isinstance(row, dict)]
    assert windows == [(2, "a", "1"), (32, "b", "1"), (62, "b", "2"), (92, "b", "2"), (122, "b", "2")]
    assert [line for line, item in found if isinstance(item, Skipped)] == [22, 52, 82, 112, 142]
    assert (121, Malformed("its acc_y should be a number, not 'nan'")) in found


def test_prediction_covers_the_end_and_ignores_labels(tmp_path):
    file = table(tmp_path / "a.csv", motion(np.arange(50)), activity=["a", "b"] * 25)
    source = {"rate": 20, "columns": {"label": "activity", "subject": "absent"}}
    assert [row["start"] for _, row in items(file, "predict", source)] == [0, 1, 1.5]


@pytest.mark.parametrize(
    ("scale", "columns", "source", "message"),
    [
        (1, {}, {}, r"sources\.s\.rate"),
        (1, {"time": np.arange(60) * 20}, {}, "20 s apart.*time_unit"),
        (1, {"time": np.arange(60) // 50}, {}, "0 s apart"),
        (0.1, {}, {"rate": 20}, "suggests g"),
        (1, {}, {"rate": 20, "acc_unit": "g"}, "suggests m/s2"),
        (1, {}, {"rate": 100}, "no unbroken stretch of 1 s"),
        (1, {}, {"rate": 20}, "no subject to split by"),
        (1, {"subject": "ann"}, {"rate": 20}, "only 1 subject"),
    ],
)
def test_an_ambiguous_recording_is_refused(tmp_path, scale, columns, source, message):
    file = table(tmp_path / "a.csv", motion(np.arange(60)) * scale, **columns)
    reader = Windows(
        Files(str(file), "files"),
        Settings(window=20, split=WHOLE if "suggests" in message else {}),
        Source(name="s", **source),
        "train",
    )
    with pytest.raises(UserError, match=message):
        list(reader.read(reader.pieces()[0]))


@pytest.mark.parametrize(
    "sizes", [(7332, 916, 918), (1670, 208, 210), (3627, 453, 454), (8400, 1050, 1050), (1, 1, 1), (3, 1, 1)]
)
def test_split_sizes_are_the_papers_and_never_zero(sizes):
    parts = deal(sum(sizes), {"valid": 0.1, "test": 0.1}, 3431).values()
    assert tuple(map(len, parts)) == sizes
    assert sorted(np.concatenate(list(parts))) == list(range(sum(sizes)))


def test_a_subject_stays_in_one_split_across_files(tmp_path):
    for day in range(2):
        table(tmp_path / f"{day}.csv", motion(np.arange(200) + day), subject=np.arange(200) // 20)
    settings, source = Settings(window=20), Source(name="s", rate=20)
    subjects = []
    for split in ("train", "valid", "test"):
        reader = Windows(Files(str(tmp_path), "files"), settings, source, split)
        subjects.append([row["subject"] for piece in reader.pieces() for _, row in reader.read(piece)])
    assert [len(each) for each in subjects] == [16, 2, 2]
    assert sorted(name for each in subjects for name in set(each)) == list("0123456789")


def test_label_columns_go_by_name_and_a_changing_label_is_marked(tmp_path):
    labels = np.zeros((1, 20, 2))
    labels[..., 0], labels[0, 15:, 1] = 7, 1
    paths = {"data": tmp_path / "x.npy", "labels": tmp_path / "y.npy"}
    np.save(paths["data"], np.full((1, 20, 9), 5.0))
    np.save(paths["labels"], labels)
    source = {"label_columns": ["user", "activity"], "columns": {"label": "activity", "subject": "user"}}
    [row] = rows(paths, source=source, mode="raw")
    assert (row["labels"], row["subject"], row["signal"].shape) == (["0", None], "7", (20, 6))
    with pytest.raises(UserError, match="Did you mean 'activity'"):
        rows(paths, source=source | {"columns": {"label": "activty"}})
    with pytest.raises(UserError, match="label_columns must name each column"):
        rows(paths)
    with pytest.raises(UserError, match=r"windows are \[20, 9\].*\[120, 6 or more\]"):
        rows(paths, source=source, window=120)


@pytest.mark.skipif(not UCI.exists(), reason="needs the UCI recordings")
def test_a_raw_recording_gives_the_windows_of_the_authors_arrays(tmp_path):
    values = np.hstack([np.loadtxt(UCI / f"raw/{sensor}_exp01_user01.txt.gz") for sensor in ("acc", "gyro")])
    labels = np.zeros(len(values), int)
    for experiment, _, activity, first, last in np.loadtxt(UCI / "raw/labels.txt", int):
        if experiment == 1:
            labels[first:last] = activity
    found = rows(table(tmp_path / "a.csv", values, label=labels), source={"rate": 50, "acc_unit": "g"}, window=120)
    found = [row for row in found if 1 <= int(row["labels"][0]) <= 6]
    assert len(found) > 30
    np.testing.assert_allclose(
        [row["signal"] for row in found], np.load(UCI / "data_20_120.npy")[: len(found)], atol=1e-5
    )
    assert [int(row["labels"][0]) - 1 for row in found] == np.load(UCI / "label_20_120.npy")[
        : len(found), 0, 0
    ].tolist()
