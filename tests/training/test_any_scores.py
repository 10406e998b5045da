"""Evaluations as a LightningModule's may be: with no val_loss, with other names, or with no validation at all."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, Run, config_of, resume

from ipu_core.cli import main
from ipu_core.config import InputError
from ipu_core.config.score_names import mode_of, score_name
from ipu_core.runs import outcome
from ipu_core.runs.scores import TAKEN
from ipu_core.tasks.scores import Scorer
from ipu_core.trainers import torch_trainer
from ipu_core.training.loop import Loop

SMALL = [*TINY_DATA, "data.train_samples=64", "data.test_samples=9", "epochs=3"]  # Two steps an epoch.


@pytest.fixture
def evaluations(monkeypatch):
    """Fill this with what the validations are to give, in turn."""
    given, scores = [], Scorer.scores
    monkeypatch.setattr(Scorer, "scores", lambda self, split: given.pop(0) if split == "val" else scores(self, split))
    monkeypatch.setattr(torch_trainer, "check_monitor", lambda *_: None)  # As for a module.
    return given


def test_scores_without_a_loss_and_under_other_names(evaluations, tmp_path, capsys):
    clashing = {"lr": 7.0, "status": 8.0, "train_loss": 9.0, "train_accuracy": 10.0, "test_loss": 11.0}
    evaluations += [
        {"val_acc": x, "ptl/score": np.float32(y), "train_f1_epoch": torch.tensor(x), "matrix": np.eye(2), **extra}
        for x, y, extra in [(0.25, 3, {"once": 1}), (0.75, 1, {}), (0.5, 2, clashing)]
    ]
    for each in evaluations:
        each["val_samples"] = 37
    again = dict(evaluations[-1])
    run = Run(tmp_path / "run", *SMALL, "monitor=ptl/score", "monitor_mode=min")
    summary, last = run.summary, run.metrics[-1]
    assert (run.code, summary["status"], summary["best_checkpoint"]) == (0, "finished", "step_00000004")
    assert run.column("ptl/score") == [3, 1, 2] and run.column("train_f1_epoch") == [0.25, 0.75, 0.5]
    assert (summary["val_acc"], summary["ptl/score"], summary["val_loss"]) == (0.5, 2, None)
    assert not {"matrix", "once"} & {*summary, *last}
    for name, value in clashing.items():
        assert summary[f"logged_{name}"] == last[f"logged_{name}"] == value
        assert value not in (summary.get(name), last.get(name))
    assert all(name in TAKEN or name in summary["other_scores"] or name[:4] in ("val_", "test") for name in summary)
    printed = capsys.readouterr().out
    assert "val_acc 0.5000 over 37 samples\nAlso logged: ptl/score 2.0000" in printed

    evaluations.append(again)
    assert main(["evaluate", str(run.folder)]) == 0
    assert "val_acc 0.500000 (as recorded)\nptl/score 2.000000 (as recorded)" in capsys.readouterr().out
    assert main(["report", str(run.folder), "--output", str(tmp_path / "report")]) == 0
    assert "ptl/score" in capsys.readouterr().out

    bounds = ["trainer=lightning", "+require.min={val_acc:0.6}", "+require.max.train_f1_epoch=0.6"]
    assert outcome.missed_requirements(config_of(*bounds).require, summary) == [
        "val_acc 0.5 is below require.min.val_acc=0.6"
    ]


def test_a_misspelt_monitor_is_put_right_on_resume(evaluations, tmp_path, capsys):
    evaluations += [{"val_acc": x, "val_samples": 37} for x in (0.75, 0.75, 0.25, 0.5)]
    run = Run(tmp_path, *SMALL, "monitor=val/accuracy")
    assert (run.code, run.summary["last_checkpoint"]) == (2, "step_00000002_unscored")
    assert "which has val_acc, train_loss" in capsys.readouterr().err
    assert resume(tmp_path, "monitor=val/acc").code == 0
    assert (run.column("val_acc"), run.summary["best_checkpoint"]) == ([0.75, 0.25, 0.5], "step_00000002")
    assert resume(tmp_path, "monitor=train_loss", "epochs=4").code == 2
    assert "monitor cannot change after the first evaluation" in capsys.readouterr().err


@pytest.mark.parametrize("monitor", ["null", "train/loss"])
def test_no_validation(monitor, evaluations, tmp_path, capsys):
    evaluations += [{"val_samples": 0} for _ in range(4)]
    highest = ["monitor_mode=max"] if monitor != "null" else []
    run = Run(tmp_path / "run", *SMALL, f"monitor={monitor}", *highest, "require.max_val_loss=9")
    best = 2 + 2 * np.reshape(run.column("train_loss"), (3, 2)).mean(1).argmax() if highest else 6
    assert (run.code, run.summary["val_samples"], run.summary["test_samples"]) == (3, 0, 9)
    assert run.summary["best_checkpoint"] == f"step_{best:08d}" and (best != 6) == bool(highest)
    printed = capsys.readouterr()
    assert "with no validation" in printed.out and "the run has no val_loss" in printed.err
    assert main(["evaluate", str(run.folder)]) == 2
    assert "gives no scores on the val split" in capsys.readouterr().err
    if not highest:
        assert main(["evaluate", str(run.folder), "--split", "test", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["test_loss"] == run.summary["test_loss"]
        assert main(["report", str(run.folder), "--output", str(tmp_path / "report")]) == 0
        assert capsys.readouterr().out.split()[:3] == ["runs", "train_loss", "samples/s"]


def test_a_calls_values_join_its_last_line(tmp_path):
    end_call = Loop.end_call

    def with_values(loop, result):
        end_call(loop, result._replace(values={"norm": loop.step, "lr": 7.0}))

    with mock.patch.object(Loop, "end_call", with_values):
        run = Run(tmp_path, *SMALL, "ipu.device_iterations=2", "epochs=2")
    assert [line.get("norm") for line in run.metrics] == [None, 0, None, 2]
    assert run.column("logged_lr") == [7, 7] and 7 not in run.column("lr")


@pytest.mark.parametrize(
    ("logged", "name", "mode"),
    [
        ("val/acc", "val_acc", "max"),
        ("loss/valid", "val_loss", "min"),
        ("train_f1_epoch", "train_f1_epoch", "max"),
        ("val_top5_error", "val_top5_error", "min"),
        ("val_neg_loss", "val_neg_loss", None),
        ("ptl/score", "ptl/score", None),
    ],
)
def test_what_a_name_tells(logged, name, mode):
    assert (score_name(logged), mode_of(logged)) == (name, mode)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("monitor=val_kappa", "add monitor_mode=min or monitor_mode=max"),
        ("monitor=test_loss", "would choose by the test split"),
        ("monitor_mode=min", "monitor_mode needs monitor"),
        ("+require.min.accuracy=0.5", "val_NAME, test_NAME or train_loss"),
    ],
)
def test_settings_that_cannot_work(override, cause):
    with pytest.raises(InputError, match=cause):
        config_of(override)
