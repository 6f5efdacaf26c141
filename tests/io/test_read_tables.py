"""Text and Parquet tables, as people save them."""

import gzip
import zipfile

import numpy as np
import pytest

from knn_xp.io import delimited, read_dataset
from knn_xp.io.dataset import Request
from knn_xp.io.read import read_batches

rng = np.random.default_rng(0)
X = np.column_stack([rng.integers(1000, 90000, 40), rng.uniform(-5, 20, (40, 2)).round(4)])
Y = ["often", "très peu", "never", "often"] * 10
HEADER = ["miles", "games", "ice cream", "Class"]


def table(separator=",", header=HEADER, cell=str, end="\n", labels=Y):
    rows = [
        [cell(int(a)), cell(b), cell(c), label] for (a, b, c), label in zip(X.tolist(), labels, strict=True)
    ]
    return "".join(separator.join(row) + end for row in ([header] if header else []) + rows)


def comma(number):
    return str(number).replace(".", ",")


def indexed(text, first, name=str):
    header, *lines = text.splitlines(keepends=True)
    return first + header + "".join(f"{name(row + 1)},{line}" for row, line in enumerate(lines))


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(tmp_path / name, **options)

    return read


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 700)


SAVED_FORMS = {
    "plain": table(),
    "no header": table(header=None),
    "tabs": table("\t"),
    "bars": table("|"),
    "semicolons": table(";"),
    "decimal commas": table(";", cell=comma),
    "decimal commas, no header": table(";", None, comma),
    "decimal commas with tabs": table("\t", None, comma),
    "decimal commas in quotes": table(cell=lambda number: f'"{comma(number)}"'),
    "thousands commas": table(cell=lambda number: f'"{number:,}"'),
    "thousands points": table(";", cell=lambda number: f"{number:,}".translate({44: 46, 46: 44})),
    "thousands spaces": table(";", cell=lambda number: comma(f"{number:_}").replace("_", " ")),
    "exponents": table(cell=lambda number: f"{number:.10E}"),
    "space after separator": table(", ", labels=[f'"{label}"' for label in Y]),
    "aligned": table("  ", cell=lambda number: f"{number:>9}"),
    "aligned, no header": table("  ", None, cell=lambda number: f"{number:>9}"),
    "single spaces": table(" ", None, labels=[f'"{label}"' for label in Y]),
    "single spaces, decimal commas": table(" ", None, comma, labels=[f'"{label}"' for label in Y]),
    "windows line ends": table(end="\r\n"),
    "old mac line ends": table(end="\r"),
    "doubled line ends": table(end="\r\r\n"),
    "no last line end": table().rstrip(),
    "trailing separators": table(end=",,\n"),
    "empty first column": "".join("," + line for line in table().splitlines(keepends=True)),
    "blank rows": table().replace("never\n", "never\n\n,,,\n  \n"),
    "title": "Survey 2024\n\n" + table(),
    "padded title": "Survey,,,\n,,,\n" + table(),
    "title, no header": "Survey 2024\n" + table("\t", None),
    "export details": "Exported,2024-01-31\nRows,40\n" + table(),
    "separator line": "sep=;\n" + table(";"),
    "savetxt header": "# " + table(),
    "pandas index": indexed(table(), ","),
    "pandas index, saved twice": indexed(indexed(table(), "Unnamed: 0,"), ","),
    "pandas numbered columns": indexed(table(header=list("0123")), ","),
    "numbered columns": table(header=list("0123")),
    "years as headers": table(header=["2021", "2022", "2023", "label"]),
    "R write.csv": indexed(table(), '"",', lambda row: f'"{row}"'),
    "R write.table": indexed(table(), "", lambda row: f'"{row}"'),
    "id column": indexed(table(), "Id,"),
    "remarks": table(end=',"fine,\nthanks"\n').replace('"fine,\nthanks"', "remarks", 1),
    "decomposed accent": table().replace("è", "e\u0300", 3),
    "byte-order mark": table(header=None).encode("utf-8-sig"),
    "utf-16": table("\t", end="\r\n").encode("utf-16"),
    "windows code page": table(";").encode("cp1252"),
}


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_reads_the_same(read, form):
    data = read(SAVED_FORMS[form])
    np.testing.assert_array_equal(data.X, X)
    assert data.y.tolist() == Y


def test_compressed_tables(read, tmp_path):
    np.testing.assert_array_equal(read(gzip.compress(table().encode()), "DATA.CSV.GZ").X, X)
    with zipfile.ZipFile(tmp_path / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", table())
    for path in ("data.zip", "data.zip/data.csv"):
        np.testing.assert_array_equal(read_dataset(tmp_path / path).X, X)


def test_an_accent_far_down_the_file(read):
    data = read(("1,2,plain\n" * 30_000 + "3,4,très peu\n" * 5).encode("cp1252"))
    assert data.y[-1] == "très peu"


@pytest.mark.parametrize("label", ["好瓜", "é", "нравится", "a 👍"])
def test_utf8_is_never_taken_for_a_code_page(read, label):
    assert read(table(labels=[label] * 40)).y[0] == label


def test_the_encoding_can_be_given(read):
    assert read("1,2,好瓜\n3,4,坏瓜\n".encode("gbk"), encoding="gbk").y.tolist() == ["好瓜", "坏瓜"]
    with pytest.raises(ValueError, match="cannot be read as ascii"):
        read(table(), encoding="ascii")
    for name in ("klingon", "hex"):
        with pytest.raises(ValueError, match="unknown encoding"):
            read(table(), encoding=name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_under_a_given_encoding(read, encoding):
    data = read("\ufeff1,x\n2,y\n".encode(encoding), encoding=encoding)
    assert (data.X.tolist(), data.y.tolist()) == ([[1], [2]], ["x", "y"])


@pytest.mark.parametrize("columns", [2, 60])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "café tea"),
        ("cp1252", "groß klein müde"),
        ("cp1251", "да нет"),
        ("gbk", "喜欢 不喜欢 一般"),
        ("gbk", "好瓜 坏瓜"),
        ("cp949", "고양이 강아지"),
        ("utf-16-le", "cat dog"),
    ],
)
def test_code_pages_are_recognised_among_many_numbers(read, encoding, words, columns):
    labels = words.split() * 20
    numbers = np.random.default_rng(0).random((len(labels), columns)).round(3).astype(str)
    text = "".join(",".join([*row, label]) + "\n" for row, label in zip(numbers, labels, strict=True))
    assert read(text.encode(encoding)).y.tolist() == labels


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("big5", "好瓜 壞瓜"),
        ("cp1250", "dużo mało średnio"),
        ("cp1250", "červená zelená žlutá"),
        ("cp1254", "küçük büyük ağ\u0131r"),
    ],
)
def test_other_code_pages_can_be_named(read, encoding, words):
    content = "".join(f"1.5,{word}\n" for word in words.split()).encode(encoding)
    assert read(content, encoding=encoding).y.tolist() == words.split()


def test_a_plain_start_is_not_taken_for_a_code_page(read, monkeypatch):
    monkeypatch.setattr("knn_xp.io.text._SNIFFED_BYTES", 100)
    text = "a,b,label\n" + "1,2,x\n" * 50 + "3,4,très peu\n"
    data = read(text)
    assert data.y[-1] == "très peu"
    assert " text" not in data.notes[0]
    with pytest.raises(ValueError, match="--encoding"):
        read(text.encode("cp1252"))


def test_one_line_says_how_the_table_was_read(read):
    (note,) = read("Survey\n" + table(";", cell=comma)).notes
    assert note.endswith(
        "semicolon-separated, decimal commas, 1 title line skipped, header on line 2, "
        "3 features, labels in column 4 ('Class')"
    )


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("line", [2, 3, 39])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,,3,often", r"column 2 \('games'\): the value is missing"),
        ("1,2,NaN,often", r"column 3 \('ice cream'\): the value is missing"),
        ("1,2,1e999,often", r"column 3 .* not a finite number"),
        ("1,two,3,often", r"column 2 .* 'two' is not a number"),
        ("1,2,3,", r"column 4 .* missing"),
        ("1,2", r"column 3 .* has 2 cells of 4"),
        ("1,2,3,often,5", r"column 5: a cell too many"),
        ('1,2,3,"often', r"column 4 .* quote is not closed"),
    ],
)
def test_faults_name_the_line_and_column(read, line, row, message):
    lines = table().splitlines()
    lines[line - 1] = row
    with pytest.raises(ValueError, match=rf"data\.csv, line {line}, {message}"):
        read("\n".join(lines))


@pytest.mark.parametrize("row", ["1,2", "1,n/a,3,often", "?,?,?,often", "1,x,3,never", "1,2,3,4,often"])
def test_a_damaged_first_row_is_not_taken_for_a_title_or_header(read, row):
    with pytest.raises(ValueError, match="line 1, column"):
        read(row + "\n" + table(header=None))


@pytest.mark.parametrize(
    ("content", "message", "options", "first_row"),
    [
        ("1,234\t5\ta\n2,500\t6\tb\n", "line 1, column 1.*--decimal", {"decimal": ","}, [1.234, 5]),
        ("1.000;5;a\n2.000;6;b\n", "line 1, column 1.*--decimal", {"decimal": ","}, [1000, 5]),
        ("0,1,2\n5,3,1\n7,7,2\n", "--header or --no-header", {"header": True}, [5, 3, 1]),
        ("0,1,2\n5,3,1\n7,7,2\n", "--header or --no-header", {"header": False}, [0, 1, 2]),
        ("400,410,420,wine\n" + "1,5,2,red\n" * 12, "--header or --no-header", {"header": True}, [1, 5, 2]),
        ("1,a,x\n2,a,x\n3,b,y\n", "could be column 2 or column 3", {"label": 3}, [1]),
        ("x,y,class\n1,2 kg,a\n2,3 kg,a\n", "column 2 .*units", {"ignore": "y"}, [1]),
        ("1,Cat\n2,cat\n3,Cat\n", "'Cat' and 'cat'", {"exact_labels": True}, [1]),
    ],
)
def test_an_ambiguity_is_refused_until_an_option_settles_it(read, content, message, options, first_row):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **options).X[0].tolist() == first_row


@pytest.mark.usefixtures("blocks")
def test_the_decimal_mark_can_first_appear_late(read):
    data = read("1;2;a\n" * 2000 + "1,5;2;b\n")
    assert data.X[-1].tolist() == [1.5, 2]
    with pytest.raises(ValueError, match=r"line 2002, column 1.*does not fit the decimal mark"):
        read("1;2;a\n" * 2000 + "1,5;2;b\n1.5;2;b\n")


def test_numbers_alone_have_no_label_unless_one_is_named(read):
    content = "a,b,c\n1,2,0\n3,4,1\n"
    assert read(content).y is None
    for label in ("C", "3", 3, -1):
        data = read(content, label=label)
        assert (data.X.tolist(), data.y.tolist(), data.feature_names) == (
            [[1, 2], [3, 4]],
            [0, 1],
            ["a", "b"],
        )
    with pytest.raises(ValueError, match=r"no column 0 .* from 1 to 3"):
        read(content, label=0)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "2.0", "-7"], [1, 2, -7]),
        (["1,5", "2", "3"], [1.5, 2, 3]),
        (["007", "7", "7"], ["007", "7", "7"]),
        (["9007199254740993", "9007199254740992", "1"], ["9007199254740993", "9007199254740992", "1"]),
        (["a", "A", "NA"], ["a", "A", "NA"]),
    ],
)
def test_label_types(read, cells, labels):
    assert read("x;target\n" + "".join(f"1;{cell}\n" for cell in cells)).y.tolist() == labels


def test_row_names_and_truth_values(read):
    data = read("Alpha,3,True,love\nBeta 2,2,False,love\nGamma,101,True,action\nDelta,99,True,action\n")
    assert data.names == ["Alpha", "Beta 2", "Gamma", "Delta"]
    assert data.X.tolist() == [[3, 1], [2, 0], [101, 1], [99, 1]]
    assert data.y.tolist() == ["love", "love", "action", "action"]


def test_columns_are_matched_to_the_training_table(read):
    training = read(table())
    data = read("age,Ice Cream ,miles,GAMES\n50,3,1,2\n60,6,4,5\n", like=training)
    assert data.X.tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "left out column 1 ('age')" in data.notes[0]
    assert read("1,2,3\n", like=training).X.tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"lacks columns .* 'games'"):
        read("miles,sport,ice cream\n1,2,3\n", like=training)
    with pytest.raises(ValueError, match=r"2 columns of numbers.* 3 features"):
        read("1,2\n", like=training)


def test_the_label_of_a_table_that_is_matched_by_name(read):
    training = read("a,b,y\n1,2,0\n3,4,1\n", label=3)
    assert read("y,a,b\n7,1,2\n", like=training, label=3).y.tolist() == [7]
    assert read("a,b,y,truth\n1,2,7,8\n", like=training, label="truth").y.tolist() == [8]
    with pytest.raises(ValueError, match=r"column 3 \('b'\): is a feature"):
        read("truth,a,b\n7,1,2\n", like=training, label=3)


def test_a_headerless_table_follows_the_training_positions(read):
    data = read("9,5,6\n", like=read("7,1,2\n8,3,4\n", label=1))
    assert (data.X.tolist(), data.y.tolist()) == ([[5, 6]], [9])


def test_batches_are_bounded_and_numbered_throughout(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 600)
    (tmp_path / "long.csv").write_text("1,2,3\n" * 1000)
    batches = list(read_batches(tmp_path / "long.csv", Request()))
    assert max(len(batch.X) for batch in batches) <= 101
    assert [name for batch in batches for name in batch.names] == [str(row) for row in range(1000)]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "data.csv", "empty"),
        ("a,b\n", "data.csv", "no rows of numbers"),
        ("a,b,c\n1,2,3,4\n5,6,7,8\n", "data.csv", "header has 3 names, but the rows have 4"),
        (gzip.compress(table().encode())[:-20], "data.csv.gz", "damaged or cut off"),
        (b"PK\3\4 workbook", "data.xlsx", "save the sheet as CSV"),
        (bytes(range(256)) * 9, "data.bin", "data.bin"),
    ],
    ids=range(6),
)
def test_files_that_are_no_table(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_a_feature_that_counts_the_rows_is_pointed_out(read):
    assert read(indexed(table(), "No,")).notes[0].endswith("pass --ignore 1 if it is no feature")


@pytest.mark.parametrize(("cell", "count"), [(b"1", 6_000_000), (b"1,", 1_100_000)])
def test_an_endless_line_is_refused(read, monkeypatch, cell, count):
    monkeypatch.setattr("knn_xp.io.text.MAX_LINE_CHARACTERS", 2**20)
    with pytest.raises(ValueError, match="over the limit"):
        read(gzip.compress(cell * count), "data.csv.gz")


def test_dating_file(data_folder):
    rows = [line.split("\t") for line in (data_folder / "dating.txt").read_text().splitlines()]
    data = read_dataset(data_folder / "dating.txt")
    assert data.X.tolist() == [[float(cell) for cell in row[:3]] for row in rows]
    assert data.y.tolist() == [row[3] for row in rows]


def test_parquet(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "data.parquet"
    names = [f"row {row}" for row in range(40)]
    columns = {"a": X[:, 0].astype(int), "kind": Y, "b": X[:, 1], "c": X[:, 2], "__index_level_0__": names}
    parquet.write_table(pyarrow.table(columns), path, row_group_size=7)
    data = read_dataset(path)
    np.testing.assert_array_equal(data.X, X)
    assert (data.y.tolist(), data.names, data.feature_names) == (Y, names, ["a", "b", "c"])
    parquet.write_table(pyarrow.table({"a": [1, None], "label": [1, 2]}), path)
    with pytest.raises(ValueError, match=r"column 1 \('a'\), row 1 .* missing"):
        read_dataset(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a valid Parquet file"):
        read_dataset(path)


def test_a_pandas_index_in_parquet_is_no_feature(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pytest.importorskip("pandas").DataFrame({"patient": [907, 15, 4], "age": [30, 40, 50]})
    frame.set_index("patient").to_parquet(tmp_path / "data.parquet")
    data = read_dataset(tmp_path / "data.parquet")
    assert (data.X.tolist(), data.y, data.names) == ([[30], [40], [50]], None, ["907", "15", "4"])
