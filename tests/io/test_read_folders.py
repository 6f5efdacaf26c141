"""Digit matrices and pictures: single files, folders and archives."""

import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from knn_xp.io import Dataset, read_dataset

MATRICES = np.random.default_rng(0).integers(0, 2, (4, 5, 7), dtype=np.uint8)
NAMES = ["0_0.txt", "0_10.txt", "0_2.txt", "7_1.txt"]


def as_text(matrix, end="\n", gap=""):
    return "".join(gap.join(map(str, row)) + end for row in matrix)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "digits", dict(zip(NAMES, map(as_text, MATRICES), strict=True)))


def test_a_folder_is_read_in_sorted_name_order(folder):
    write(folder, {".DS_Store": b"\0", "Thumbs.db": b"\0", "._0_0.txt": b"\0", "README.txt": "Hello"})
    data = read_dataset(folder)
    np.testing.assert_array_equal(data.X, MATRICES)
    assert (data.names, data.y.tolist()) == (NAMES, [0, 0, 0, 7])
    assert data.notes[0].endswith("left out 'README.txt'")


@pytest.mark.parametrize(
    "content",
    [
        as_text(MATRICES[1], "\r\n"),
        as_text(MATRICES[1], "\r"),
        as_text(MATRICES[1], " \n"),
        as_text(MATRICES[1]).rstrip(),
        "\n" + as_text(MATRICES[1]) + "\n  \n",
        as_text(MATRICES[1]).encode("utf-8-sig"),
        as_text(MATRICES[1], "\r\n").encode("utf-16"),
    ],
    ids=range(7),
)
def test_saved_forms_of_a_matrix(folder, content):
    write(folder, {NAMES[1]: content})
    np.testing.assert_array_equal(read_dataset(folder).X, MATRICES)
    np.testing.assert_array_equal(read_dataset(folder / NAMES[1]).X, MATRICES[1:2])


def test_a_matrix_with_spaces_between_its_digits(folder):
    training = read_dataset(write(folder, {NAMES[1]: as_text(MATRICES[1], gap=" ")}))
    np.testing.assert_array_equal(training.X, MATRICES)
    np.testing.assert_array_equal(read_dataset(folder / NAMES[1], like=training).X, MATRICES[1:2])


@pytest.mark.parametrize("name", [NAMES[0], NAMES[3]])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("000000\n" + "0000000\n" * 4, ", line 1: 6 digits instead of 7"),
        ("0000000\n" * 4 + "00000000\n", ", line 5: 8 digits instead of 7"),
        ("0000000\n" * 4, ", line 4: ends after 4 rows"),
        ("0000000\n" * 6, ", line 6: ends after 6 rows"),
        ("0000000\n00O0000\n", ", line 2, column 3: found 'O'"),
        ("", ": the file is empty"),
    ],
)
def test_a_malformed_matrix_is_named(folder, name, content, message):
    with pytest.raises(ValueError, match=name + message):
        read_dataset(write(folder, {name: content}))


def test_folders_in_a_zip(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "both" / "train")
    shutil.copytree(folder, tmp_path / "both" / "test")
    write(tmp_path / "both", {"__MACOSX/test/._0_0.txt": b"\0"})
    archive = shutil.make_archive(tmp_path / "both", "zip", tmp_path / "both")
    np.testing.assert_array_equal(read_dataset(f"{archive}/test").X, MATRICES)
    assert read_dataset(f"{archive}/test/7_1.txt").y.tolist() == [7]
    with pytest.raises(ValueError, match="'test', 'train' are classes"):
        read_dataset(archive)
    assert read_dataset(archive, label="name").y.tolist() == [0, 0, 0, 7] * 2
    with pytest.raises(FileNotFoundError, match=r"not found in the archive.*'train'"):
        read_dataset(f"{archive}/tset")


def test_an_archive_that_claims_an_absurd_size(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("0_0.txt", "01\n10\n")
        archive.filelist[0].file_size = 2**50
    with pytest.raises(ValueError, match="claims to hold"):
        read_dataset(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["cat/IMG_1.txt", "dog/IMG_2.txt"], ["cat", "dog"]),
        (["all/3/a.TXT", "all/4/a.txt"], [3, 4]),
        (["all/big_cat_1.txt", "all/dog_1 (2).txt"], ["big_cat", "dog"]),
        (["one.txt", "two.txt"], None),
    ],
)
def test_where_labels_come_from(tmp_path, names, labels):
    data = read_dataset(write(tmp_path, dict.fromkeys(names, "01\n10\n")))
    assert (None if data.y is None else data.y.tolist()) == labels


@pytest.mark.parametrize("path", [".", NAMES[0], f"../digits/{NAMES[0]}"])
def test_a_folder_gives_its_name_however_it_is_reached(folder, monkeypatch, path):
    monkeypatch.chdir(folder)
    assert set(read_dataset(path, label="folder").y) == {"digits"}


def test_a_name_without_a_label_among_labelled_ones(folder):
    with pytest.raises(ValueError, match=r"mystery\.txt: the name gives no label"):
        read_dataset(write(folder, {"mystery.txt": as_text(MATRICES[0])}))


def test_missing_and_empty_places(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        read_dataset(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match="is empty"):
        read_dataset("")
    with pytest.raises(ValueError, match="holds no digit matrices"):
        read_dataset(tmp_path)


def test_pictures_keep_their_pixels(tmp_path):
    grey = np.random.default_rng(1).integers(0, 256, (3, 6, 9), dtype=np.uint8)
    Image.fromarray(grey[0]).save(tmp_path / "a_1.PNG")
    Image.fromarray(grey[1]).save(tmp_path / "a_2.bmp")
    Image.fromarray(grey[2].astype(np.uint16) * 257).save(tmp_path / "b_1.png")
    data = read_dataset(tmp_path)
    np.testing.assert_array_equal(data.X, grey)
    assert (data.y.tolist(), data.notes) == (["a", "a", "b"], ())
    Image.new("RGB", (30, 30), (10, 20, 30)).save(tmp_path / "b_2.png")
    data = read_dataset(tmp_path)
    np.testing.assert_array_equal(data.X[:3, ..., 1], grey)
    assert data.X[3, 0, 0].tolist() == [10, 20, 30]
    assert data.notes[0].endswith("1 resized to 6 x 9")


@pytest.mark.parametrize(("dtype", "unfit"), [(np.float32, 0.5), (np.float32, 300), (np.int32, -1000)])
def test_wide_pixels_are_not_clipped(tmp_path, dtype, unfit):
    Image.fromarray(np.array([[0, 7, 255]], dtype)).save(tmp_path / "a.tif")
    assert read_dataset(tmp_path).X.tolist() == [[[0, 7, 255]]]
    Image.fromarray(np.array([[0, 1, unfit]], dtype)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif: .*do not fit 8-bit"):
        read_dataset(tmp_path)


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.kron([[255, 0]], np.ones((8, 8))).astype(np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    (picture,) = read_dataset(tmp_path).X
    np.testing.assert_array_equal(picture > 127, np.kron([[1], [0]], np.ones((8, 8))))


def cross(mode, size, paper, ink, box, width):
    image = Image.new(mode, size, paper)
    left, top, right, bottom = box
    pen = ImageDraw.Draw(image)
    pen.line([(left + right) / 2, top, (left + right) / 2, bottom], ink, width)
    pen.line([left, (top + bottom) / 2, right, (top + bottom) / 2], ink, width)
    return image


BITMAP = np.asarray(cross("L", (32, 32), 0, 1, (0, 0, 31, 31), 6))


@pytest.mark.parametrize(
    "picture",
    [
        cross("L", (32, 32), 255, 0, (0, 0, 31, 31), 6),
        cross("L", (32, 32), 0, 255, (0, 0, 31, 31), 6),
        cross("RGB", (400, 300), "white", "navy", (200, 20, 360, 180), 3),
        cross("L", (200, 200), 120, 30, (50, 50, 150, 150), 18),
        cross("RGBA", (99, 99), (0, 0, 0, 0), "black", (10, 10, 90, 90), 4),
        cross("RGBA", (99, 99), (0, 0, 0, 0), "white", (10, 10, 90, 90), 4),
    ],
    ids=["dark ink", "light ink", "thin pen off centre", "grey paper", "black on clear", "white on clear"],
)
@pytest.mark.parametrize("dark_training", [False, True])
def test_pictures_are_converted_to_match_the_training_images(tmp_path, picture, dark_training):
    trained = 255 * (1 - BITMAP) if dark_training else BITMAP
    picture.save(tmp_path / "cross.png")
    (converted,) = read_dataset(tmp_path / "cross.png", like=Dataset(trained[None], None, ["0"])).X
    assert np.mean(converted == trained) > 0.93


def test_conversions_are_reported(tmp_path):
    cross("RGB", (64, 64), "white", "black", (9, 9, 50, 50), 5).save(tmp_path / "cross.jpg")
    (note,) = read_dataset(tmp_path, like=Dataset(BITMAP[None], None, ["0"])).notes
    assert note.endswith("1 made grey, 1 resized to 32 x 32, 1 inverted, 1 centred on their ink")


def test_digit_matrices_take_the_values_of_training_pictures(tmp_path):
    training = Dataset(255 * (1 - BITMAP[None]), None, ["0"])
    data = read_dataset(write(tmp_path, {"a.txt": as_text(BITMAP)}), like=training)
    np.testing.assert_array_equal(data.X, training.X)


def test_a_matrix_of_another_size_is_not_stretched_to_fit_bitmaps(tmp_path):
    with pytest.raises(ValueError, match="ends after 31 rows"):
        read_dataset(write(tmp_path, {"a.txt": as_text(BITMAP[1:])}), like=Dataset(BITMAP[None], None, ["0"]))


def test_damaged_and_oversized_pictures(tmp_path):
    path = tmp_path / "a.png"
    Image.effect_noise((50, 50), 50).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 10**6, 10**6) + content[24:29]
    huge = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    for damaged, message in [(content[:500], "truncated"), (b"text", "not a picture"), (huge, "limit")]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"a\.png: .*{message}"):
            read_dataset(path)


def test_the_textbook_digits(data_folder):
    data = read_dataset(data_folder / "digits.zip" / "testDigits")
    with zipfile.ZipFile(data_folder / "digits.zip") as archive:
        lines = [archive.read(f"testDigits/{name}").decode().split() for name in data.names]
    assert len(data.names) == 946
    assert data.X.tolist() == [[list(map(int, line)) for line in file] for file in lines]
    assert data.y.tolist() == [int(name[0]) for name in data.names]
