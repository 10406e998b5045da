import contextlib
import csv
import io
import json
import random

import numpy as np
import pytest

from ipu_core.config import InputError
from ipu_core.data.tables.column import Column
from ipu_core.data.tables.numbers import parse_numbers
from ipu_core.data.tables.splits import split_rows, strata_of
from ipu_core.data.tables.targets import read_targets

pa = pytest.importorskip("pyarrow")

from ipu_core.data.tables import delimited, records  # noqa: E402
from ipu_core.data.tables.files import TableFile  # noqa: E402
from ipu_core.data.tables.labelled import read_labelled  # noqa: E402

HEADER = ["size", "city", "kind"]
ROWS = [[1234.5, "Zürich", "a"], [-0.25, "Rome, Italy", "b"], [None, "Oslo", "a"], [7.0, "Oslo", "b"]]
CLEAN = 'size,city,kind\n1234.5,Zürich,a\n-0.25,"Rome, Italy",b\n,Oslo,a\n7,Oslo,b\n'
GERMAN = "size;city;kind\n1234,5;Zürich;a\n-0,25;Rome, Italy;b\n;Oslo;a\n7;Oslo;b\n"
LINES = "".join(json.dumps(dict(zip(HEADER, row))) + "\n" for row in ROWS)
# Each with the numbers of its rows.
SPELLINGS = {
    "clean.csv": (CLEAN, [2, 3, 4, 5]),
    "bom and crlf.CSV": ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3, 4, 5]),
    "cr.csv": (CLEAN.replace("\n", "\r").rstrip(), [2, 3, 4, 5]),
    "decimal commas.csv": (GERMAN, [2, 3, 4, 5]),
    "thousands.csv": (GERMAN.replace("1234", "1.234").replace("-0,25", "(0,25)"), [2, 3, 4, 5]),
    "utf-16.tsv": (GERMAN.replace(";", "\t").encode("utf-16"), [2, 3, 4, 5]),
    "title.csv": ('kind\n"Two\nlines",,\n\n' + CLEAN, [5, 6, 7, 8]),
    "sep.csv": ("sep=;\n" + GERMAN, [3, 4, 5, 6]),
    "blank rows.csv": (CLEAN.replace("a\n", "a\n\n  \n,,\n") + " \n,,,,\n", [2, 6, 7, 11]),
    "spaces.csv": (CLEAN.replace(",", ", ").replace(",  ", ", ").replace("Oslo", '"Oslo"'), [2, 3, 4, 5]),
    "trailing separators.csv": (CLEAN.replace("\n", ",,\n"), [2, 3, 4, 5]),
    "index.csv": ("".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())), [2, 3, 4, 5]),
    "headings.csv": (CLEAN.replace("size,city,kind", "Size , CITY,Kind"), [2, 3, 4, 5]),
    "macOS.csv": (CLEAN.replace("ü", "u\u0308").replace("\n,", "\nNA,"), [2, 3, 4, 5]),
    "joined.csv": (CLEAN.replace("\n,", "\nsize,city,kind\n,"), [2, 3, 5, 6]),
    "clean.jsonl": (LINES, [1, 2, 3, 4]),
    "mixed.jsonl": (LINES.replace("7.0", '"7"').replace('"size": null, ', "").replace("\n", "\n \n", 1), [1, 3, 4, 5]),
}


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def column_of(*cells):
    return Column.of("y", cells, lambda row: f"t.csv, row {row + 2}")


def check_rows(path, numbers):
    file = TableFile(path, ["kind"])
    rows = file.read(file.require(HEADER, "which is wanted"))
    np.testing.assert_array_equal(rows.numbers("size").values, [1234.5, -0.25, np.nan, 7])
    assert [[rows.column(name)[row] for name in HEADER[1:]] for row in range(4)] == [row[1:] for row in ROWS]
    assert [rows.place(row) for row in range(len(rows))] == [f"{path}, row {number}" for number in numbers]


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_file_as_people_save_it(name, tmp_path):
    check_rows(saved(tmp_path, SPELLINGS[name][0], name), SPELLINGS[name][1])


def test_parquet(tmp_path):
    table = pa.table({name: pa.array(cells) for name, cells in zip(HEADER, zip(*ROWS))})
    table = table.set_column(1, "city", table["city"].dictionary_encode())
    pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "t.parquet", row_group_size=3)
    check_rows(tmp_path / "t.parquet", [1, 2, 3, 4])


@pytest.mark.parametrize("seed", range(5))
def test_batches_have_the_rows_and_numbers_of_pythons_csv(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 128)
    draw, text = random.Random(seed), io.StringIO()
    kinds = ([], ["  "], ["", "", ""], None, None, None, "padded")
    rows = [["a", "b", "c"]]
    for number in range(200):
        kind, cells = draw.choice(kinds), [str(number), draw.choice(["x", "x,y", 'say "x"', "two\nlines"]), "z"]
        rows.append(cells if kind is None else [*cells, ""] if kind == "padded" else kind)
    csv.writer(text).writerows(rows)
    batches = list(TableFile(saved(tmp_path, text.getvalue()), ["a"]).batches())
    found = [
        (int(each.place(n).split()[-1]), *row) for each in batches for n, row in enumerate(zip(*map(each.cells, "abc")))
    ]
    assert found == [(number, *row[:3]) for number, row in enumerate(rows, 1) if "".join(row).strip()][1:]
    assert len(batches) > 10


@pytest.mark.parametrize("cell", ['"two\nlines"', "plain"])
def test_a_file_that_is_read_at_once_has_the_same_rows(cell, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 128)
    text = "Title\na,b\n" + "".join(f"{n},{cell}\n" + "\n,\na,b\n" * (n % 7 == 0) for n in range(300))
    file = TableFile(saved(tmp_path, text), ["a"])
    (whole,), pieces = file.batches(at_once=True), list(file.batches())
    for describe in (lambda rows: rows.cells("a"), lambda rows: list(map(rows.place, range(len(rows))))):
        assert describe(whole) == [each for rows in pieces for each in describe(rows)]
    assert whole.cells("a") == list(map(str, range(300))) and len(pieces) > 10


def test_json_lines_whose_keys_and_types_change(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_FIRST_LINES", 1)
    rows = [{"a": 1, "b": "2024-01-02", "tags": []}] * 25 + [{"a": 2.5, "late": 1, "tags": ["x", "y"]}] * 25
    rows += [{"a": "n/a", "b": 3, "tags": ["y"]}]
    read = TableFile(saved(tmp_path, "\n".join(map(json.dumps, rows)), "t.jsonl")).read()
    np.testing.assert_array_equal(read.numbers("a").values, [1] * 25 + [2.5] * 25 + [np.nan])
    assert (read.column("b").values, read.column("late").values) == (["2024-01-02", "", "3"], ["", "1"])
    assert read_targets(read.column("tags"), "labels").values.sum(axis=0).tolist() == [25, 26]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.5", "1,234", "-1e3", "+.5"], [1234.5, 1234, -1000, 0.5]),
        (["1.234,5", "1.234", "1\xa0234,5", "2,5-"], [1234.5, 1234, 1234.5, -2.5]),
        (["1.234", "12", "\u22123", "\uff11\uff12", "1'000"], [1.234, 12, -3, 12, 1000]),
        (["$1,200.50", "-$3", "($4)", "TRUE", "false", "?", "#DIV/0!"], [1200.5, -3, -4, 1, 0, np.nan, np.nan]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    numbers = parse_numbers(column_of(*cells))
    np.testing.assert_array_equal(numbers.values, values)
    assert not numbers.is_text.any()


def test_what_is_not_a_number():
    cells = ["1,2,3", "12 kg", "1_000", "1.2.3", "(3", "-3-", "10²", "€5", "0x10", "2024-01"]
    assert parse_numbers(column_of("$1", *cells)).is_text.tolist() == [False] + [True] * len(cells)


def test_a_number_that_can_be_read_two_ways(tmp_path):
    def first(text, **options):
        return TableFile(saved(tmp_path, text), ["a"], **options).read().numbers("a").values[0]

    assert (first("a;b\n1,234;0,5\n"), first("a;b\n1,234;0.5\n"), first("a;b\n1.234;0,5\n")) == (1.234, 1234, 1234)
    assert (first("a;b\n1.234;5\n"), first('a,b\n1.234,"1,2"\n')) == (1.234, 1.234)
    assert (first("a;b\n1,234;5\n", decimal="point"), first("a;b\n1.234;5\n", decimal="comma")) == (1234, 1234)
    with pytest.raises(InputError, match=r"row 2, column 'a': '1,234' could be 1.234 or 1234.*data.decimal=comma"):
        first("a;b\n1,234;5\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "size,kind\n", "row 1 has headings, but there are no rows"),
        ("t.csv", "size,kind", "row 1 has headings, but there are no rows"),
        ("t.csv", "Title\n" + GERMAN.replace("kind", "kinds"), "row 2 has no column 'kind'.*Did you mean 'kinds'"),
        ("t.csv", CLEAN + "1,Oslo\n", "row 6 has 2 cells, but the header in row 1 has 3"),
        ("t.csv", CLEAN + "1,5,Oslo,a\n", "row 6 has 4 cells"),
        ("t.csv", CLEAN.replace("\n", ",\n") + "1,5,Oslo,a\n", "row 6 has 4 cells"),
        ("t.csv", CLEAN.replace("Oslo,a", 'Oslo,"a'), "row 4: a quote opens here"),
        ("t.csv", CLEAN.replace("city", "size"), "2 columns headed 'size'"),
        ("t.csv", CLEAN.encode("cp1252"), "CSV UTF-8"),
        ("t.csv", ",".join(map(str, range(25_001))), "25,001 columns. The limit is 25,000"),
        ("t.jsonl", LINES + "{,}", "row 5 is not a JSON object"),
        ("t.json", json.dumps(ROWS), "row 1 is not a JSON object"),
        ("t.jsonl", '{"kind": ' + "[" * 100_000, "row 1 is not a JSON object"),
        ("t.parquet", CLEAN, "cannot be read as Parquet"),
        ("t.xlsx", CLEAN, "Save or unpack it as CSV"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_faulty_file_is_refused_with_its_row(name, content, message, tmp_path):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_labelled(saved(tmp_path, content, name), "kind", "class")


@pytest.mark.parametrize(("name", "text"), [("t.csv", CLEAN), ("t.jsonl", LINES)])
def test_any_damage_is_read_or_refused(name, text, tmp_path):
    draw, read = random.Random(0), 0
    for _ in range(150):
        letters = list(text)
        for _ in range(2):
            letters[draw.randrange(len(letters))] = draw.choice([*'",;\n\r\\\0[{ ', "", "x" * 300])
        with contextlib.suppress(InputError):
            table = read_labelled(saved(tmp_path, "".join(letters), name), "kind", "class")
            assert all(len(table.rows.numbers(each).values) == len(table.targets.values) for each in table.inputs)
            read += 1
    assert read


def test_targets_of_each_kind():
    found = read_targets(column_of("10", "2.0", " 2", "10"), "class")
    assert (found.classes, found.values.tolist()) == (["2", "10"], [1, 0, 0, 1])
    assert read_targets(column_of("NA", "EU"), "class", ["NA", "AS", "EU"]).values.tolist() == [0, 2]
    assert read_targets(column_of("TRUE", "false", "true"), "class").values.tolist() == [1, 0, 1]
    found = read_targets(column_of("dog; cat", "", "cat;cat;"), "labels", separator=";")
    assert (found.classes, found.values.tolist()) == (["cat", "dog"], [[1, 1], [0, 0], [1, 0]])
    assert read_targets(column_of("1,5", "-2"), "number").values.tolist() == [1.5, -2]
    assert [read_targets(column_of("1", last), None).kind for last in ("2", "2.5", "x")] == ["class", "number", "class"]


def test_several_labels_under_classification_get_a_warning():
    assert "task=multilabel" in read_targets(column_of("cat;dog", "cat"), "class").warnings[0]
    assert "task=multilabel" in read_targets(column_of("cat,dog", "cat", "dog"), "class").warnings[0]
    assert not read_targets(column_of("Paris, Texas", "Paris, France"), "class").warnings


@pytest.mark.parametrize(
    ("cells", "kind", "message"),
    [
        (["1", "tall", "x"], "number", r"row 3, column 'y': 'tall' is not a number \(1 more row"),
        (["1", "1e39"], "number", "row 3, column 'y': '1e39' is infinite"),
        (["1", "NaN"], "number", "row 3, column 'y': the target is missing"),
        (["a", "", "b"], "class", "row 3, column 'y': the target is missing"),
        (["a", "a"], "class", "row 2 to row 3, column 'y' has only one class, 'a'"),
        (["Cat", "dog", "cat"], "class", "row 4, column 'y': 'cat' is nearly the same as 'Cat' in t.csv, row 2"),
        ([f"{number}.5" for number in range(30)], "class", "row 2, .*task=regression"),
        (["a;b"], "labels", "row 2, .*data.label_separator"),
    ],
)
def test_a_faulty_target_is_refused_with_its_row(cells, kind, message):
    with pytest.raises(InputError, match=f"t.csv, {message}"):
        read_targets(column_of(*cells), kind)


@pytest.mark.parametrize("kind", ["class", "number"])
def test_a_row_of_totals_is_refused(kind, tmp_path):
    text = "x,y\n" + "a,0\nb,1\n" * 10
    assert len(read_labelled(saved(tmp_path, text + "c,9\n"), "y", kind).rows) == 21
    with pytest.raises(InputError, match="row 22, column 'y': '10' is the sum of the cells above"):
        read_labelled(saved(tmp_path, text + "Total,10\n"), "y", kind)


def test_shares_are_seeded_and_stratified():
    strata = np.repeat([0, 1, 2], [700, 200, 100])
    rows = split_rows({"train": 1000}, None, strata, "t.csv", 0.2, 0.1, seed=3).rows
    counts = {split: np.bincount(strata[each]).tolist() for split, each in rows.items()}
    assert counts == {"train": [490, 140, 70], "val": [140, 40, 20], "test": [70, 20, 10]}
    assert sorted(np.concatenate(list(rows.values()))) == list(range(1000))
    assert split_rows({"train": 1000}, None, strata, "t.csv", 0.3, 0.1, seed=3).rows["test"].tolist() == list(
        rows["test"]
    )
    assert split_rows({"train": 1000}, None, strata, "t.csv", 0.2, 0.1, seed=4).rows["test"].tolist() != list(
        rows["test"]
    )
    bands = strata_of(read_targets(column_of(*map(str, range(400))), "number"))
    assert bands.tolist() == [number // 40 for number in range(400)]


def test_splits_from_a_column_and_from_files(tmp_path):
    def splits(marks, **options):
        text = "x,y,Split\n" + "".join(f"{number},{'ab'[number % 2]},{mark}\n" for number, mark in enumerate(marks))
        table = read_labelled(saved(tmp_path, text), "y", "class", **options)
        assert table.inputs == ["x"]
        return {split: table.rows.numbers("x").values[rows].tolist() for split, rows in table.splits.items()}

    assert splits(["train", "Train", "test", "valid"]) == {"train": [0, 1], "val": [3], "test": [2]}
    other = saved(tmp_path, "Y;more;X\nb;?;8,5\n", "other.csv")
    assert splits(["train", "train", "val"], test_file=other) == {"train": [0, 1], "val": [2], "test": [8.5]}
    assert len(splits(["train"] * 4 + ["test"], val_share=0.5)["val"]) == 2
    for marks, options, message in [
        (["train", "train", "test"], {}, "row 2 to row 4, column 'Split': the val split is empty"),
        (["val", "val"], {}, "row 2 to row 3, column 'Split': the train split is empty"),
        (["train", "train", "2"], {}, "row 4, column 'Split': '2' is none of train, val and test"),
        (["train", "val", "train"], {}, "row 2, column 'y': this and every other training row has 'a'"),
        (["train", "train", "val"], {"val_file": other}, "row 4, column 'Split': a val row, but data.val_file"),
        (["train", "train", "val"], {"val_share": 0.5}, "data.val_share would be ignored"),
    ]:
        with pytest.raises(InputError, match=message):
            splits(marks, **options)
