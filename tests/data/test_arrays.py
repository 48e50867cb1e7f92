import gzip
import io

import numpy as np
import pytest

from rayjobs.data.readers.arrays import Arrays, read_array
from rayjobs.errors import UserError


def saved(path, array):
    np.save(path, array)
    return str(path)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "i2", "?"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_comes_back_as_saved(tmp_path, dtype, order):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype, order=order)
    assert read_array(saved(tmp_path / "a.npy", array)).tolist() == array.tolist()


def test_a_compressed_array_is_read(tmp_path):
    np.save(plain := io.BytesIO(), np.arange(5))
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress(plain.getvalue()))
    assert read_array(str(tmp_path / "a.npy.gz")).tolist() == [0, 1, 2, 3, 4]


def test_pickled_objects_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.npy.*allow_pickle"):
        read_array(saved(tmp_path / "a.npy", np.array([{"a": 1}])))


@pytest.mark.parametrize("array", [np.array(["a"]), np.array(1.0), np.array([1j])])
def test_what_is_no_list_of_real_numbers_is_refused(tmp_path, array):
    with pytest.raises(UserError, match="array of numbers"):
        read_array(saved(tmp_path / "a.npy", array))


@pytest.mark.parametrize("kept", [0, 4, 40, 150])
def test_a_truncated_file_is_named(tmp_path, kept):
    file = tmp_path / "a.npy"
    saved(file, np.zeros(100))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=r"cannot read .*a\.npy"):
        read_array(str(file))


def test_sides_pair_up_record_by_record(tmp_path):
    x, y = saved(tmp_path / "x.npy", np.arange(6).reshape(3, 2)), saved(tmp_path / "y.npy", np.array([7, 8, 9]))
    reader = Arrays({"x": [x], "y": [y]})
    [piece] = reader.pieces()
    rows = [(number, row["x"].tolist(), row["y"]) for number, row in reader.read(piece)]
    assert rows == [(1, [0, 1], 7), (2, [2, 3], 8), (3, [4, 5], 9)]


def test_unequal_sides_are_refused(tmp_path):
    x, y = saved(tmp_path / "x.npy", np.zeros(3)), saved(tmp_path / "y.npy", np.zeros(2))
    reader = Arrays({"x": [x], "y": [y]})
    with pytest.raises(UserError, match=r"x\.npy has 3 records, but .*y\.npy has 2"):
        list(reader.read(reader.pieces()[0]))
    with pytest.raises(UserError, match="as many files"):
        Arrays({"x": [x, x], "y": [y]})
