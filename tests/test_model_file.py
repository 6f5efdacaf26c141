"""The model file: its fixed first version, damaged and foreign files, and atomic writing."""

import dataclasses
import io
import json
import os
import stat
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import knn_xp as kx
from knn_xp.io.atomic import write_atomically
from knn_xp.io.model import read_model, write_model

# Never regenerate this file: it stands for those that users already have.
VERSION_1 = Path(__file__).parent / "fixtures" / "model-version-1.npz"
with zipfile.ZipFile(VERSION_1) as fixture:
    MEMBERS = {name: fixture.read(name) for name in fixture.namelist()}
HEADER = json.loads(MEMBERS["model.json"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model.npz"


def rewrite(path, members=None, compression=zipfile.ZIP_STORED, **header):
    """Write the fixture with some changes, and with sound checksums."""
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in (
            MEMBERS | {"model.json": json.dumps(HEADER | header)} | (members or {})
        ).items():
            if content is not None:
                archive.writestr(name, content)
    return path


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def contents(model):
    return repr(dataclasses.asdict(model))


def test_version_1():
    model = read_model(VERSION_1)
    assert model.rows.tolist() == [[3, 104], [2, 100], [1, 81], [101, 10], [99, 5], [98, 2]]
    assert model.targets.tolist() == ["Romance"] * 3 + ["Action"] * 3
    assert (model.kind, model.k, model.metric, model.p, model.ties) == (
        "classifier",
        4,
        "minkowski",
        np.inf,
        "nearest",
    )
    assert (model.scaling.offset.tolist(), model.scaling.spread.tolist()) == ([1, 2], [100, 102])
    assert (model.feature_names, model.row_names) == (["fights", "kisses"], list("abcdef"))
    assert model.vote_scales().tolist() == [1, 2, 1, 4, 4, 4]
    with pytest.warns(UserWarning, match="feature names"):
        assert kx.load(VERSION_1).predict_proba([[18, 90]]).tolist() == [[0.5, 0.5]]


def test_numpy_alone_can_open_it(path):
    write_model(read_model(VERSION_1), path)
    with np.load(path, allow_pickle=False) as arrays:
        assert json.loads(arrays["model.json"], parse_constant=pytest.fail) == HEADER
        assert arrays["rows"].shape == (6, 2)


def test_reading_does_not_import_scikit_learn():
    code = (
        "import sys, knn_xp.io.model as m; m.read_model(sys.argv[1]).index(); print('sklearn' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", code, VERSION_1], capture_output=True).stdout.strip()
        == b"False"
    )


def test_unknown_additions_are_ignored(path):
    assert contents(read_model(rewrite(path, {"notes.txt": "hi"}, made_by="later"))) == contents(
        read_model(VERSION_1)
    )


def test_rows_of_no_weight_are_not_mistaken_for_silent_neighbours(path):
    rewrite(path, {"sample_weight.npy": npy(np.arange(6.0))})
    with pytest.raises(ValueError, match="weight 0"):
        read_model(path).vote_scales()
    assert kx.load(path).n_samples_fit_ == 6


def test_notes_last_until_the_rows_change(path):
    model = kx.load(VERSION_1)
    kx.save(model, path)
    assert (read_model(path).row_names, read_model(path).extras) == (list("abcdef"), {"source": "films"})
    with pytest.warns(UserWarning, match="feature names"):
        kx.save(model.partial_fit([[0, 0]], ["Action"]), path)
    assert (read_model(path).row_names, read_model(path).scaling.offset.tolist()) == (None, [0, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2, "kind": "new"}, "format version 2.*upgrade"),
        ({"format": "other"}, "not a knn_xp model"),
        ({"members": {"model.json": None}}, "not a knn_xp model"),
        ({"members": {"sample_weight.npy": None}}, "no member 'sample_weight'"),
        ({"members": {"model.json": "[" * 100_000}}, "damaged"),
        ({"members": {"rows.npy": npy(np.array([[print]], dtype=object))}}, "type object"),
        (
            {
                "members": {
                    "rows.npy": MEMBERS["rows.npy"].replace(b"(6, 2), }" + b" " * 9, b"(6000000000, 2), }")
                }
            },
            "too short",
        ),
        ({"members": {"rows.npy": npy(np.full((6, 2), np.nan))}}, "NaN"),
        ({"members": {"spread.npy": npy(np.zeros(2))}}, "spread"),
        ({"members": {"targets.npy": npy(np.full(6, 2**31, "<u4").view("<U1"))}}, "valid text"),
        ({"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        ({"k": 0}, "k must be"),
    ],
)
def test_clear_errors(path, changes, message):
    with pytest.raises(ValueError, match=f"(?s)model.npz: .*{message}"):
        kx.load(rewrite(path, **changes))


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", npy(np.eye(2)), b"\x80\x04N."])
def test_foreign_files(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a knn_xp model"):
        read_model(path)


def test_every_cut_is_noticed(path):
    whole = VERSION_1.read_bytes()
    for length in range(2, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            read_model(path)


def read_or_refuse(path):
    """Return the model, or None after an error that names the file, in little memory either way."""
    tracemalloc.start()
    try:
        return read_model(path)
    except ValueError as error:
        assert str(path) in str(error)
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4 * 2**20


def test_a_changed_byte_never_changes_the_model(path):
    whole, expected = VERSION_1.read_bytes(), contents(read_model(VERSION_1))
    for position, flip in enumerate(np.random.default_rng(0).integers(1, 256, len(whole))):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ flip]) + whole[position + 1 :])
        model = read_or_refuse(path)
        assert model is None or contents(model) == expected


WORDS = [
    "inf",
    "balanced",
    "none",
    "regressor",
    "neighbours",
    "radius_classifier",
    "cosine",
    "Action",
    "rows",
    "w",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*WORDS, 10**400]),
    lambda inner: (
        st.lists(inner, max_size=6)
        | st.dictionaries(
            st.sampled_from(["classes", "outlier_label", "leaf_size", "w", "p"]), inner, max_size=2
        )
    ),
    max_leaves=8,
)
ARRAYS = st.builds(
    lambda shape, dtype, value: npy(np.full(shape, value).astype(dtype)),
    st.sampled_from([(), (0,), (2,), (6,), (6, 1), (6, 2), (6, 0), (5, 2), (6, 1, 2)]),
    st.sampled_from(["?", "i1", ">i8", "f2", ">f8", "c8", "U3", "S3", "M8[s]", "V8"]),
    st.sampled_from([0, 1, -1]),
)


@st.composite
def edited_member(draw):
    name = draw(st.sampled_from(sorted(MEMBERS)))
    stem, content = name.partition(".")[0], MEMBERS[name]
    start = draw(st.integers(0, len(content)))
    spliced = content[:start] + draw(st.binary(max_size=4)) + content[start + draw(st.integers(0, 4)) :]
    as_json, as_array = {f"{stem}.json": json.dumps(draw(JSON))}, {f"{stem}.npy": draw(ARRAYS)}
    return {name: None} | draw(st.sampled_from([{name: spliced}, as_json, as_array]))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning", "ignore::DeprecationWarning")
@settings(max_examples=int(os.environ.get("KNN_XP_FUZZ_CASES", 400)))
@given(
    change=edited_member().map(lambda members: {"members": members})
    | st.dictionaries(st.sampled_from(sorted(HEADER.keys() - {"members"})), JSON, max_size=2)
)
def test_any_content_gives_a_model_or_a_clear_error(path, change):
    if read_or_refuse(rewrite(path, **change)) is not None:
        try:
            model = kx.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            assert model.n_samples_fit_ == 6


class TestAtomicWriting:
    def test_an_interruption_leaves_the_old_file_alone(self, tmp_path):
        (tmp_path / "out").write_text("old")
        with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "out") as stream:
            stream.write(b"new")
            raise KeyboardInterrupt
        assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

    def test_links_and_permissions_are_kept(self, tmp_path):
        (tmp_path / "private").touch(0o600)
        (tmp_path / "link").symlink_to("private")
        with write_atomically(tmp_path / "link") as stream:
            stream.write(b"new")
        assert (tmp_path / "link").is_symlink()
        assert (tmp_path / "private").read_bytes() == b"new"
        assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600

    def test_a_pipe_is_written_in_place(self, tmp_path):
        os.mkfifo(tmp_path / "pipe")
        with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
            with write_atomically(tmp_path / "pipe") as stream:
                stream.write(b"rows")
            assert reader.read() == b"rows"

    def test_errors_name_the_file_that_was_asked_for(self, tmp_path):
        with (
            pytest.raises(FileNotFoundError, match=r"out\.csv"),
            write_atomically(tmp_path / "none" / "out.csv"),
        ):
            pass
