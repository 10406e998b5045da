"""`evaluate`, `predict` and `export` of a run on a table."""

import csv
import functools
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from inference.inference_helpers import run_command
from table_helpers import INPUTS, KINDS, by_hand, of_split, outputs_by_hand, rows_of, train_on, write

import ipu_core
from ipu_core.tasks import Regression

pytest.importorskip("pyarrow")

TASKS = {
    "kind": ["task.class_weights=balanced", "+require.min.test_accuracy=0"],
    "price": ["task=regression"],
    "tags": ["task=multilabel", "data.label_separator=';'", "task.threshold=0.4", "precision=mixed"],
}
NEW = rows_of(23, seed=5)
NEW[1].update(time="", city="Lima")


@pytest.fixture
def command(capsys):
    return functools.partial(run_command, capsys)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By target. Their table is gone."""

    @functools.lru_cache(maxsize=None)
    def run(target):
        folder = tmp_path_factory.mktemp(target)
        made = train_on(folder / "run", write(folder / "t.csv", rows_of()), target, *TASKS[target])
        (folder / "t.csv").unlink()
        return made

    return run


def expected_for(run, target, rows):
    outputs = outputs_by_hand(run.folder / "model.safetensors", rows)
    prices = [row["price"] for row in of_split("train")]
    if target == "price":
        return outputs[:, 0].numpy() * np.std(prices) + np.mean(prices)
    return (outputs.softmax(1) if target == "kind" else outputs.sigmoid()).numpy()


@pytest.mark.parametrize("target", TASKS)
def test_predictions_are_plain_pytorchs(target, runs, command, tmp_path):
    run, path = runs(target), write(tmp_path / "new.csv", [{**row, "split": "?", target: ""} for row in NEW])
    outcome, expected = command("predict", run.folder, path, "--json"), expected_for(run, target, NEW)
    results, classes = outcome.json, run.summary["classes"]
    assert outcome.code == 0 and "'time' (1), 'city' (1)" in outcome.err
    assert [each.pop("row") for each in results] == list(range(23))
    if target == "price":
        assert results == [{"value": pytest.approx(value, rel=1e-6)} for value in expected]
    for each, row in zip(results, expected) if classes else ():
        chosen = classes[row.argmax()] if target == "kind" else [x for x, share in zip(classes, row) if share >= 0.4]
        assert each == {"class": chosen, "probabilities": pytest.approx(dict(zip(classes, row)), abs=1e-5)}
    reordered = write(tmp_path / "reordered.csv", NEW, INPUTS[::-1])
    assert ipu_core.load(run.folder).predict(reordered) == outcome.json


def test_csv_keeps_text_as_text(runs, command, tmp_path):
    run, path = runs("kind"), write(tmp_path / "new.csv", NEW)
    header, *rows = csv.reader(io.StringIO(command("predict", run.folder, path).out))
    expected = expected_for(run, "kind", NEW)
    assert header == ["row", "class", *(f"probability_{name}" for name in KINDS)]
    assert [row[1] for row in rows] == [["'=1+1", "high", "low"][number] for number in expected.argmax(axis=1)]
    assert "'=1+1" in [row[1] for row in rows]
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, atol=1e-5)
    header, *rows = csv.reader(io.StringIO(command("predict", run.folder, path, path, "--top", "1").out))
    assert header == ["file", "row", "class", "class_1", "probability_1"] and len(rows) == 46


def test_a_bad_row_costs_no_other_and_refusals(runs, command, tmp_path):
    run = shutil.copytree(runs("price").folder, tmp_path / "run")
    path = write(tmp_path / "new.csv", [NEW[0], {**NEW[0], "size": "big"}, NEW[2]])
    outcome = command("predict", run, path, "--json")
    assert outcome.code == 2 and "new.csv, row 3, column 'size': 'big' is not a number" in outcome.err
    assert [each["row"] for each in outcome.json] == [0, 2]
    assert "no column 'city', which the model takes" in command("predict", run, write(path, NEW, INPUTS[:2])).err
    assert "no rows" in command("predict", run, write(path, [], INPUTS)).err
    assert "no probabilities" in command("predict", run, path, "--top", "2").err
    path.write_text("time;size;city\n1700000000;1,234;Oslo\n")
    assert "--decimal" in command("predict", run, path).err
    (result,) = command("predict", run, path, "--decimal", "comma", "--json").json
    row = {"time": 1.7e9, "size": 1.234, "city": "Oslo"}
    assert result["value"] == pytest.approx(expected_for(runs("price"), "price", [row])[0], rel=1e-6)
    (run / "table.json").write_text((run / "table.json").read_text().replace('"deviation"', '"std"'))
    outcome = command("predict", run, path)
    assert outcome.code == 2 and "table.json is damaged" in outcome.err


@pytest.mark.parametrize(
    ("target", "picture"),
    [("kind", "confusion.png"), ("price", "predicted_against_true.png"), ("tags", "precision_recall.png")],
)
def test_evaluate_gives_the_recorded_scores_of_both_splits(target, picture, runs, command, tmp_path):
    run, moved = runs(target), write(tmp_path / "moved.csv", rows_of())
    assert "If it has moved, give data.root" in command("evaluate", run.folder).err
    outcome = command("evaluate", run.folder, f"data.root={moved}", "--json", "-o", tmp_path)
    assert (outcome.code, outcome.err, Path(outcome.json["picture"]).name) == (0, "", picture)
    tested = ipu_core.load(run.folder).evaluate(f"data.root={moved}", split="test")
    for result, split in ((outcome.json, "val_"), (tested, "test_")):
        scores = {name: value for name, value in result.items() if name.startswith(split)}
        assert scores == result["recorded"] == {name: run.summary[name] for name in scores} and len(scores) > 4


def test_evaluate_on_another_table(runs, command, tmp_path):
    run, path = runs("price"), write(tmp_path / "new.csv", NEW, [*INPUTS, "price"])
    outcome = command("evaluate", run.folder, f"data.root={path}", "--json", "-o", tmp_path)
    errors = expected_for(run, "price", NEW) - [row["price"] for row in NEW]
    assert outcome.json["val_rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    assert outcome.json["recorded"] is None and "cannot be compared" in outcome.err

    write(path, [row for row in NEW if row["kind"] == "low"], [*INPUTS, "kind"])
    outcome = command("evaluate", runs("kind").folder, f"data.root={path}", "--json", "-o", tmp_path)
    assert outcome.code == 0 and outcome.json["val_auroc"] is None  # One class does not define it.
    for overrides in (["data.ignore=size"], ["task=regression"], ["data=synthetic"], [f"data.test_file={path}"]):
        assert command("evaluate", runs("kind").folder, *overrides).code == 2


def test_training_rows_in_another_table_are_counted(runs, command, tmp_path):
    run, own = shutil.copytree(runs("price").folder, tmp_path / "run"), write(tmp_path / "t.csv", rows_of())
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace(str(runs("price").folder.parent), str(tmp_path)))
    path = write(tmp_path / "new.csv", [*NEW, *of_split("train")[:5], *of_split("val")], [*INPUTS, "price"])
    assert "5 of these 49 rows equal training rows" in command("evaluate", run, f"data.root={path}").err
    write(own, rows_of(140))
    assert "has changed since the run" in command("evaluate", run).err


def onnx_predictions(path, rows):
    """From what the file itself says."""
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    metadata = session.get_modelmeta().custom_metadata_map
    numbers, categories = json.loads(metadata["numbers"]), json.loads(metadata["categories"])
    codes = [[values.index(row[x]) if row[x] in values else -1 for x, values in categories.items()] for row in rows]
    values = [[np.nan if row[name] == "" else row[name] for name in numbers] for row in rows]
    return session.run(None, {"numbers": np.array(values), "categories": np.array(codes)})[0]


@pytest.mark.parametrize("target", TASKS)
def test_the_export_takes_the_tables_cells(target, runs, command, tmp_path):
    pytest.importorskip("onnxruntime")
    assert command("export", runs(target).folder, "-o", tmp_path).code == 0
    found = onnx_predictions(tmp_path / "model.onnx", NEW)
    np.testing.assert_allclose(found, expected_for(runs(target), target, NEW), rtol=1e-6, atol=1e-5)


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1] / 1000) ** 2


class Thousands:
    def __call__(self, model, batch):
        return squared_error(model, batch)

    def decode(self, outputs):
        return [{"price": 1000 * each[0], "note": "@home"} for each in outputs]


class Rounded(Regression):
    def decode(self, predictions):
        return [{"value": round(each)} for each in predictions.tolist()]


def test_a_users_task_that_decodes(command, tmp_path):
    path, new = write(tmp_path / "t.csv", rows_of()), write(tmp_path / "new.csv", NEW)
    data = ["data=table", f"data.root={path}", "data.target=price", "data.ignore=[kind,tags]", "model=mlp", "epochs=1"]
    own, rounded, silent = (
        ipu_core.train(*data, "device=cpu", f"hydra.run.dir={tmp_path / str(number)}", task=task)
        for number, task in enumerate((Thousands(), Rounded, squared_error))
    )
    outputs = outputs_by_hand(own.folder / "model.safetensors", NEW)
    assert [each["price"] for each in own.predict(new)] == pytest.approx(1000 * outputs[:, 0].numpy(), abs=1e-3)
    model = ipu_core.load(own.folder).model()
    torch.testing.assert_close(model(torch.tensor(by_hand(NEW, of_split("train")))), outputs)
    assert [each["value"] for each in rounded.predict(new)] == expected_for(rounded, "price", NEW).round().tolist()
    with pytest.raises(ipu_core.InputError, match="decode"):
        silent.predict(new)

    config = (own.folder / "config.yaml").read_text()
    (own.folder / "config.yaml").write_text(config.replace("ipu_core.objects.task", f"{__name__}.Thousands"))
    assert command("predict", own.folder, new, "--trust-code").out.splitlines()[1].endswith(',"\'@home"')
    pytest.importorskip("onnxruntime")
    assert "Output: outputs, float32 (batch, 1)" in command("export", own.folder, "--trust-code").out
    np.testing.assert_allclose(onnx_predictions(own.folder / "model.onnx", NEW), outputs, atol=1e-5)
