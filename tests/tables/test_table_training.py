"""`data=table` and `model=mlp`."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, Run, assert_close, resume
from inference.inference_helpers import run_command, trained
from table_helpers import INPUTS, by_hand, of_split, rows_of, train_on, write

from ipu_core.config import InputError
from ipu_core.data import table

pytest.importorskip("pyarrow")


def inputs_of(data, split):
    count = len(getattr(data, split))
    return next(data.batches(split, np.arange(count), count, None))[0].numpy()


def with_column(tmp_path, cells, name="x", **keys):
    rows = [{name: cell, "other": n * 0.37 % 1, "y": "ab"[n % 2]} for n, cell in enumerate(cells)]
    rows = [{**row, "split": "val" if n >= len(cells) - 2 else "train"} for n, row in enumerate(rows)]
    return table(write(tmp_path / "t.csv", rows), "y", **keys)


def test_columns_are_encoded_from_the_training_rows_alone(tmp_path):
    rows = rows_of()
    rows[4].update(time="", size=1e6, city="Lima")  # A validation row.
    data = table(write(tmp_path / "t.csv", rows), "kind", ignore=["price", "tags"])
    for split in ("train", "val", "test"):
        expected = by_hand([row for row in rows if row["split"] == split], of_split("train"))
        np.testing.assert_allclose(inputs_of(data, split), expected, rtol=1e-6, atol=1e-6)
    assert data.encoding.names == INPUTS


def test_the_rules_for_categories(tmp_path):
    data = with_column(tmp_path, ["a", " a", "", "NA", "TRUE", "true", "once", "once ", "rare", "new", "a"])
    assert data.encoding.categories[0].values == ["", "a", "once", "true"]
    assert inputs_of(data, "train")[-1, 1:].tolist() == inputs_of(data, "val")[0, 1:].tolist() == [0] * 4
    assert with_column(tmp_path, ["2", "2.0", "10", "10"] * 2, categorical="x").encoding.categories[0].values == [
        "10",
        "2",
    ]
    data = with_column(tmp_path, ["2", "4", "5more"] * 4)
    assert data.encoding.width == 4 and "row 4, column 'x': '5more' is not a number" in str(data.plan_notes())
    assert with_column(tmp_path, [7] * 6 + [8, 9]).encoding.names == ["other"]
    assert len(with_column(tmp_path, [f"c{n // 2}" for n in range(2100)]).encoding.categories[0].values) == 1000
    with pytest.raises(InputError, match=r"t.csv, row 32, column 'x': 'l2' is not a number.*data.categorical"):
        with_column(tmp_path, [*np.arange(30) / 4, "l2", 1, 2])


@pytest.mark.parametrize(
    ("name", "cells", "is_identifier"),
    [
        ("x", [f"user{n}" for n in range(60)], True),
        ("x", range(1000, 7000, 100), True),
        ("x", np.random.RandomState(0).permutation(60), True),
        ("PatientId", np.random.RandomState(0).randint(10**8, size=30).repeat(2), True),
        ("paid", np.random.RandomState(0).randint(10**5, size=60), False),
        ("x", np.arange(60) / 7, False),
        ("x", np.arange(60) % 25, False),
    ],
)
def test_an_identifier_gets_a_warning(name, cells, is_identifier, tmp_path):
    notes = with_column(tmp_path, cells, name).plan_notes()
    assert any(note.startswith(f"Warning: the column '{name}' looks like an id") for note in notes) == is_identifier
    assert not any("Warning" in note for note in with_column(tmp_path, cells, name, ignore=name).plan_notes())


def test_a_file_as_people_save_it_gives_the_same_run(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows, keys = rows_of(), {"ignore": ["kind", "tags"], "target_kind": "number"}
    lines = [";".join(f'"{cell}"' if ";" in str(cell) else str(cell) for cell in row.values()) for row in rows]
    lines[40:40] = ["", ";;;;;;"]
    text = "\r\n".join(["Prices 2024;;", "", ";".join(rows[0]), *lines]).replace(".", ",")
    (tmp_path / "german.csv").write_bytes(text.encode("utf-8-sig"))
    typed = [{**row, "size": None if row["size"] == "" else row["size"]} for row in rows]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, typed)))
    parquet.write_table(pyarrow.Table.from_pylist(typed), tmp_path / "t.parquet")
    clean = table(write(tmp_path / "t.csv", rows), "price", **keys)
    for name in ("german.csv", "t.jsonl", "t.parquet"):
        data = table(tmp_path / name, "price", **keys)
        encoding, expected = (json.loads(each.files()["table.json"]) for each in (data, clean))
        assert data.fingerprint == clean.fingerprint
        assert encoding == {**expected, "decimal_commas": name == "german.csv"}
    rows[9]["size"] += 0.01
    assert table(write(tmp_path / "t.csv", rows), "price", **keys).fingerprint != clean.fingerprint


@pytest.mark.parametrize(
    ("name", "task", "linear_model", "score", "margin"),
    [
        ("breast_cancer", [], "LogisticRegression", "val_accuracy", 0.02),
        ("diabetes", ["task=regression"], "LinearRegression", "val_r2", 0.05),
    ],
)
def test_the_defaults_match_a_linear_model(name, task, linear_model, score, margin, tmp_path):
    datasets, linear = pytest.importorskip("sklearn.datasets"), pytest.importorskip("sklearn.linear_model")
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    path = write(tmp_path / "t.csv", [{**dict(enumerate(row)), "y": each} for row, each in zip(x.tolist(), y.tolist())])
    run = trained(tmp_path / "run", "data=table", f"data.root={path}", "data.target=y", "model=mlp", *task)
    data = table(path, "y")
    train, val = data.train.rows, data.val.rows
    assert run.summary["samples"] == {"train": len(train), "val": len(val)}
    x = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
    assert run.summary[score] > getattr(linear, linear_model)().fit(x[train], y[train]).score(x[val], y[val]) - margin


def test_the_mlp_learns_what_no_line_separates(tmp_path):
    points = np.random.RandomState(0).uniform(-1, 1, (800, 2))
    path = write(tmp_path / "t.csv", [{"a": a, "b": b, "y": a * b > 0} for a, b in points.tolist()])
    run = trained(tmp_path / "run", "data=table", f"data.root={path}", "data.target=y", "model=mlp")
    assert run.summary["val_accuracy"] > 0.9


def test_layouts_trainers_and_a_resume_agree(tmp_path):
    path, sgd = write(tmp_path / "t.csv", rows_of()), ["task=regression", "optimizer=sgd", "schedule=constant"]
    whole = train_on(tmp_path / "whole", path, "price", *sgd)
    pipeline = ["ipu.stages=2", "ipu.gradient_accumulation=4", "ipu.micro_batch=2", "trainer=lightning"]
    assert_close(train_on(tmp_path / "pipeline", path, "price", *sgd, *pipeline).weights, whole.weights)
    part = train_on(tmp_path / "part", path, "price", *sgd, "epochs=1")
    moved = shutil.move(path, tmp_path / "moved.csv")
    assert resume(part.folder, "epochs=3", f"data.root={moved}").code == 0
    assert all(torch.equal(value, part.weights[name]) for name, value in whole.weights.items())
    write(moved, rows_of(seed=1))
    assert resume(part.folder, "epochs=4").code == 2


def test_plan_smoke_and_images(tmp_path, capsys):
    path = write(tmp_path / "t.csv", rows_of())
    data = ["data=table", f"data.root={path}", "data.target=kind", "model=mlp"]
    assert run_command(capsys, "plan", *data, "ipu=pipeline4", "ipu.micro_batch=2").code == 0
    assert trained(tmp_path / "smoke", *data, "debug=smoke").summary["steps"] == 3
    assert trained(tmp_path / "images", *TINY_DATA, "model=mlp", "epochs=1").summary["val_accuracy"] > 0.3


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({}, ["data.target=knid"], "{}, row 1 has no column 'knid', which data.target names. Did you mean 'kind'?"),
        ({}, ["task=regression"], "{}, row 2, column 'kind': 'low' is not a number"),
        ({"kind": "low"}, [], "{}, row 2 to row 151, column 'kind' has only one class, 'low'"),
        ({"split": "train"}, [], "{}, row 2 to row 151, column 'split': the val split is empty"),
        ({}, ["data.target=null"], "data=table needs data.target: one of {}'s 'time', 'size'"),
        ({}, ["data.ignore=[time,size,city,price,tags]"], "{} has no column to learn from"),
        ({}, ["data.categorical=kind"], "data.categorical names 'kind', which is not one of the model's inputs"),
        ({}, ["model=cnn"], "Add model=mlp"),
    ],
)
def test_bad_input_exits_2_and_says_where(change, overrides, message, tmp_path, capsys):
    path = write(tmp_path / "t.csv", [{**row, **change} for row in rows_of()])
    run = Run(tmp_path / "run", "data=table", f"data.root={path}", "data.target=kind", "model=mlp", *overrides)
    assert run.code == 2 and message.format(path) in capsys.readouterr().err
