"""IDX, ``.npy`` and ``.npz`` files."""

import gzip
import struct

import numpy as np
import pytest

from knn_xp.io import Dataset, binary, read_dataset
from knn_xp.io.dataset import Request
from knn_xp.io.read import read_batches

X = np.random.default_rng(0).integers(0, 100, (9, 3, 4), dtype=np.uint8)
Y = np.arange(9, dtype=np.uint8) % 3


def idx(array, code=0x08, dtype="u1"):
    return (
        struct.pack(f">3xB{array.ndim}I", array.ndim, *array.shape).replace(b"\0\0\0", bytes([0, 0, code]), 1)
        + array.astype(dtype).tobytes()
    )


@pytest.mark.parametrize(
    ("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")]
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_with_its_labels_beside_it(tmp_path, code, dtype, pack):
    path = tmp_path / ("t10k-images-idx3-ubyte" + ".gz" * (pack is gzip.compress))
    path.write_bytes(pack(idx(X, code, dtype)))
    assert read_dataset(path).y is None
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(Y)))
    data = read_dataset(path)
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.y, Y)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx(X)[:-1], "cut off"),
        (idx(X)[:9], "header is cut off at byte 9"),
        (idx(X) + b"\0", "goes on after"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "too short"),
        (b"\0\0\x08\x02" + bytes(8), "not a set of rows"),
        (b"<html>", "not an IDX file"),
    ],
    ids=range(6),
)
def test_malformed_idx(tmp_path, pack, content, message):
    path = tmp_path / ("images-idx3-ubyte" + ".gz" * (pack is gzip.compress))
    path.write_bytes(pack(content))
    with pytest.raises(ValueError, match=f"images-idx3-ubyte.*{message}"):
        read_dataset(path)


def test_labels_from_a_file_of_their_own(tmp_path):
    np.save(tmp_path / "X.npy", X)
    np.save(tmp_path / "y.npy", Y[:, None])
    (tmp_path / "y.idx").write_bytes(idx(Y))
    (tmp_path / "y.csv").write_text("Label\n" + "".join(f"{label}\n" for label in Y))
    for name in ("y.npy", "y.idx", "y.csv"):
        np.testing.assert_array_equal(read_dataset(tmp_path / "X.npy", labels=tmp_path / name).y, Y)
    np.save(tmp_path / "y.npy", Y[:5])
    with pytest.raises(ValueError, match="each of the 9 rows, but has 5"):
        read_dataset(tmp_path / "X.npy", labels=tmp_path / "y.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,a\n1,b\n2,a\n", "several columns"),
        (",kind\n0,1\n1,2\n2,1\n", "several columns"),
        ("1\nNaN\n2\n", r"row 1 .* missing \('NaN'\)"),
        ("species\na\nb\na\n", "one more; if 'species' is a header"),
        ("label\na\nb\na\nb\nb\nb\n", "but has more"),
    ],
)
def test_faulty_files_of_labels(tmp_path, text, message):
    np.save(tmp_path / "X.npy", X[:3])
    (tmp_path / "y.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path / "X.npy", labels=tmp_path / "y.csv")


def test_only_a_table_has_columns_to_ignore(tmp_path):
    np.save(tmp_path / "X.npy", X[:, 0])
    with pytest.raises(ValueError, match="not a table, so --ignore"):
        read_dataset(tmp_path / "X.npy", ignore=[1])


@pytest.mark.parametrize("array", [X, np.asfortranarray(X), X.astype(">f4"), X > 50], ids=range(4))
def test_npy_is_mapped_whole_or_read_in_batches(tmp_path, monkeypatch, array):
    np.save(tmp_path / "X.npy", array)
    mapped = read_dataset(tmp_path / "X.npy").X
    assert isinstance(mapped, np.memmap)
    assert not mapped.flags.writeable
    np.testing.assert_array_equal(mapped, array)
    monkeypatch.setattr(binary, "BATCH_BYTES", 1024)
    batches = list(read_batches(tmp_path / "X.npy", Request()))
    assert [batch.names for batch in batches] == [list("0123"), list("4567"), ["8"]]
    np.testing.assert_array_equal(np.concatenate([batch.X for batch in batches]), array)


def test_an_array_shaped_like_one_training_row_is_one_row(tmp_path):
    training = Dataset(X, Y, list("012345678"))
    np.save(tmp_path / "one.npy", X[4])
    np.testing.assert_array_equal(read_dataset(tmp_path / "one.npy", like=training).X, X[4:5])
    np.save(tmp_path / "turned.npy", X.reshape(9, 4, 3))
    with pytest.raises(ValueError, match="4 x 3 values, but each training row has 3 x 4"):
        read_dataset(tmp_path / "turned.npy", like=training)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1.0], [np.inf]]), "row 1 .* NaN or infinity"),
        (np.array([[{}]]), "type object"),
        (np.array([["a"]]), "holds text"),
        (np.zeros((0, 3)), "not a set of rows"),
    ],
)
def test_arrays_that_are_not_rows_of_numbers(tmp_path, array, message):
    np.save(tmp_path / "X.npy", array)
    with pytest.raises(ValueError, match=message):
        read_dataset(tmp_path / "X.npy")


@pytest.mark.parametrize(
    ("arrays", "inside", "label"),
    [
        ({"X": X, "y": Y}, "", None),
        ({"arr_0": X, "arr_1": Y}, "", None),
        ({"pixels": X, "Target": Y, "weights": Y + 1}, "", None),
        ({"pixels": X, "digit": Y}, "", "digit"),
        ({"pixels": X, "y": Y, "version": 2, "settings": {"seed": 0}}, "", None),
        ({"x_train": X + 1, "y_train": Y + 1, "x_test": X, "y_test": Y}, "x_test", None),
    ],
)
def test_npz(tmp_path, arrays, inside, label):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    data = read_dataset(tmp_path / "data.npz" / inside, label=label)
    np.testing.assert_array_equal(data.X, X)
    np.testing.assert_array_equal(data.y, Y)


def test_an_npz_with_several_sets_of_rows(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=X, x_test=X)
    with pytest.raises(ValueError, match=r"say which array .* 'x_test', 'x_train'"):
        read_dataset(tmp_path / "data.npz")


def test_fashion_mnist(data_folder):
    data = read_dataset(data_folder / "fashion-mnist" / "t10k-images-idx3-ubyte.gz")
    assert data.X.shape == (10_000, 28, 28)
    assert np.bincount(data.y).tolist() == [1000] * 10
