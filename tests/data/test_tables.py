import contextlib
import random

import pytest
from pictures import load, no_workers_left, own_cache, samples, tree, write  # noqa: F401

from ipu_core.config import InputError

LABELS = {"img/a.png": "cat", "img/b é.png": "dög", "img/c.png": "dög", "img/d.png": "cat"}
ROWS = "".join(f"{name},{label}\n" for name, label in LABELS.items())
TABLE = "file,label\n" + ROWS
SPELLINGS = {
    "plain": TABLE,
    "BOM": "\ufeff" + TABLE,
    "UTF-16 with tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "semicolons and CRLF": TABLE.replace(",", ";").replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "sep line": "sep=|\n" + TABLE.replace(",", "|"),
    "title and blank rows": "My photos, 2024\n,\n" + TABLE.replace("\n", ",,\n\n") + ",,\n",
    "spaces and quotes": "".join('"{}" , "{}" \n'.format(*line.split(",")) for line in TABLE.splitlines()),
    "no header": ROWS,
    "other headings": ",Class Name,id,Image_Path\n" + "".join(f"0,{b},7,{a}\n" for a, b in LABELS.items()),
    "Windows paths": TABLE.replace("img/", ".\\IMG\\").replace(".png", ".PNG"),
    "no extensions": TABLE.replace(".png", "").replace("file", "id"),
    "macOS accents": TABLE.replace("é", "e\u0301").replace("ö", "o\u0308", 1),
    "joined twice": TABLE + TABLE,
}


def table(root, content, name="labels.csv"):
    return write(tree(root, *LABELS) / name, content.encode() if isinstance(content, str) else content)


def everything(data, root):
    assert len(data.train) + len(data.val) == len(LABELS)
    return {**samples(data, data.train, root), **samples(data, data.val, root)}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_as_people_save_it(name, tmp_path):
    assert everything(load(table(tmp_path, SPELLINGS[name])), tmp_path) == LABELS


def test_the_ways_to_point_at_a_table(tmp_path):
    path = table(tmp_path, TABLE)
    assert everything(load(tmp_path), tmp_path) == everything(load(tmp_path, csv="labels.csv"), tmp_path) == LABELS
    path.write_text(TABLE.replace("img/", "").replace("file,label", "scan,finding"), encoding="utf-8")
    data = load(tmp_path / "img", csv=str(path), file_column="scan", label_column="Finding")
    assert "Columns of labels.csv: file from 'scan', label from 'finding'" in data.notes
    assert everything(data, tmp_path) == LABELS
    assert "set data.csv" in load(tree(tmp_path, "more/1.png")).notes[-2]


def test_splits_from_a_column_or_from_two_tables(tmp_path):
    lines = ROWS.splitlines()
    splits = "".join(f"{line},{split}\n" for line, split in zip(lines, ("train", "Train", "valid", "test")))
    data = load(table(tmp_path, "file,label,split\n" + splits))
    assert (len(data.train), samples(data, data.val, tmp_path)) == (2, {"img/c.png": "dög"})
    train, val = table(tmp_path, "\n".join(lines[:3]), "train.csv"), table(tmp_path, lines[3], "test.csv")
    for data in (load(tmp_path), load(train, val_csv=str(val))):
        assert (len(data.train), samples(data, data.val, tmp_path)) == (3, {"img/d.png": "cat"})


def test_numeric_labels(tmp_path):
    path = table(tmp_path, TABLE.replace("cat", "10.0", 1).replace("cat", "10").replace("dög", "2"))
    assert (load(path).classes, load(path, classes=[10, 2, 3]).classes) == (["2", "10"], ["10", "2", "3"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE + "img/e.png,cat", "line 6: .*img/e.png does not exist"),
        (TABLE + "C:\\photos\\a.png,cat", "line 6: .*Windows drive"),
        (TABLE + "img/a.png,", "line 6: img/a.png has no label"),
        (TABLE + "img/a.png,#N/A", "line 6: img/a.png has no label"),
        (TABLE + ",cat", "line 6: the row names no file"),
        (TABLE + "img/a.png,cat,tabby", "line 6: the row has more cells"),
        (TABLE + "img/a.png,dög", r"a.png is listed as cat in train \(.*line 2\) and dög in train"),
        (TABLE.replace("dög", '"dög', 1), "closing quote"),
        (TABLE.replace("cat", "Cat", 1), "nearly the same: Cat, cat"),
        ("file,label,split\nimg/a.png,cat,train\nimg/a.png,cat,val", "cat in train .* and cat in val"),
        ("file,label,split\nimg/a.png,cat,2", "none of train, val and test"),
        ("file,label,class\n", "could be the label: label, class. Choose one with data.label_column"),
        ("scan,finding\n" + ROWS, "first row has scan, finding"),
        ("file,label\n", "no rows"),
        ("", "it is empty"),
        (TABLE.encode("cp1252"), "CSV UTF-8"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_faulty_table_is_refused_with_its_line(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load(table(tmp_path, content))


def test_faulty_rows_can_be_skipped_and_are_counted(tmp_path):
    data = load(table(tmp_path, TABLE + "img/e.png,cat\nimg/f.png,\n"), skip_unusable=True)
    assert (everything(data, tmp_path), data.record["skipped"]) == (LABELS, 2)


def test_any_damage_is_read_or_refused(tmp_path):
    draw, path = random.Random(0), table(tmp_path, TABLE)
    for _ in range(200):
        letters = list(TABLE)
        for _ in range(2):
            letters[draw.randrange(len(letters))] = draw.choice(['"', ",", "\n", "\\", "/", "\0", "", "x" * 300])
        path.write_bytes("".join(letters).encode())
        with contextlib.suppress(InputError):
            data = load(path)
            assert set(samples(data, data.train, tmp_path)) <= set(LABELS)
