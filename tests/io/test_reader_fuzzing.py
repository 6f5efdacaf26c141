"""Damaged files give a result or a one-line error that names them, in bounded time and memory."""

import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knn_xp.io import read_dataset

MEMORY_CAP = 64 * 2**20
fuzz = settings(max_examples=150, derandomize=True, database=None, deadline=10_000)


def saved(save, *arrays):
    stream = io.BytesIO()
    save(stream, *arrays)
    return stream.getvalue()


def zipped(stream, content):
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("digits/3_0.txt"), content, zipfile.ZIP_DEFLATED)


MATRIX = b"0110\r\n1001\r\n0110\r\n"
IDX = struct.pack(">HBB3I", 0, 8, 3, 2, 2, 3) + bytes(range(12))
SAMPLES = {
    "3_0.txt": MATRIX,
    "images-idx3-ubyte": IDX,
    "images-idx3-ubyte.gz": gzip.compress(IDX, mtime=0),
    "rows.npy": saved(np.save, np.eye(3)),
    "rows.npz": saved(np.savez, np.eye(3), np.arange(3)),
    "digits.zip": saved(zipped, MATRIX),
    "table.csv": b'Title\n,a,b,label\nr1,1.5,2,"x, y"\nr2,3,-4e1,z\nr3,5,6,z\n',
    "table.txt": b"1,5;2;a\n3;4,25;b\n\n5;6;a\n",
}
insertions = st.binary(max_size=4) | st.sampled_from(
    [b"\xff" * 4, *(bytes([c]) for c in b'\0\n\r\t ,;."019')]
)


@st.composite
def damaged(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 4))):
        start, new = draw(st.integers(0, len(content))), draw(insertions)
        content[start : start + draw(st.sampled_from([len(new), len(new), 0, 1, len(content)]))] = new
    return bytes(content)


def read_or_refuse(path, culprit):
    tracemalloc.start()
    try:
        return read_dataset(path)
    except (ValueError, FileNotFoundError, ImportError) as error:  # the last for what looks like Parquet
        assert culprit in str(error)
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < MEMORY_CAP


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / "digits").mkdir()
    (folder / "warm.csv").write_bytes("1,café\n".encode("cp1252"))
    read_dataset(folder / "warm.csv")  # loads the encoding tables outside the memory cap
    return folder


@pytest.mark.filterwarnings("ignore:.*created on Python 2")  # NumPy, on odd headers
@pytest.mark.parametrize("name", SAMPLES)
@fuzz
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(scratch, name, data):
    (scratch / name).write_bytes(data.draw(damaged(SAMPLES[name])))
    if result := read_or_refuse(scratch / name, name):
        assert len(result.X) == len(result.names) > 0
        assert np.isfinite(result.X).all()


@fuzz
@given(st.text("0011\n\r 2", max_size=20))
def test_digit_text_is_read_exactly_when_it_is_a_matrix(scratch, text):
    (scratch / "digits" / "3_0.txt").write_bytes(text.encode())
    rows = [[int(digit) for digit in line] for line in text.replace(" ", "").split()]
    is_matrix = "2" not in text and len(set(map(len, rows))) == 1
    result = read_or_refuse(scratch / "digits", "3_0.txt")
    assert (result and result.X.tolist()) == ([rows] if is_matrix else None)


@fuzz
@given(st.lists(st.integers(0, 3) | st.integers(0, 2**32 - 1), max_size=4), st.integers(0, 12), st.booleans())
def test_idx_is_read_exactly_when_its_header_is_true(scratch, shape, size, compress):
    content = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(range(size))
    path = scratch / ("rows.idx.gz" if compress else "rows.idx")
    path.write_bytes(gzip.compress(content) if compress else content)
    is_true = shape and size and np.prod(shape, dtype=object) == size
    result = read_or_refuse(path, path.name)
    assert (result and result.X.ravel().tolist()) == (list(range(size)) if is_true else None)
