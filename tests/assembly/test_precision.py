"""The `precision` group, through the command."""

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close


def tiny(folder, *overrides):
    return Run(folder, *TINY_DATA, "epochs=1", *overrides)


@pytest.mark.parametrize(
    ("overrides", "dtype"),
    [
        (["precision=mixed", "precision.loss_scale=auto", "ipu=replicas4"], torch.float),
        (["precision=fp16", "precision.partials=half", "model=leaky_cnn", "optimizer=sgd"], torch.half),
        (["precision=fp16_sr", *TINY_VIT, "ipu=pipeline2", "precision.accumulators=float16"], torch.half),
    ],
)
def test_both_trainers_give_the_same_bits(overrides, dtype, tmp_path):
    loop, lightning = (tiny(tmp_path / name, *overrides, f"trainer={name}") for name in ("poptorch", "lightning"))
    for name in ("train_loss", "val_loss", "loss_scale", "gradients_flushed", "gradients_saturated"):
        assert loop.column(name) == lightning.column(name) != []
    assert_close(loop.weights, lightning.weights, 0)
    assert {value.dtype for name, value in loop.weights.items() if name.endswith("weight")} == {dtype}
    assert all(value.dtype == torch.float for name, value in loop.weights.items() if "running" in name)


@pytest.mark.parametrize("optimizer", ["adamw", "adam", "sgd", "lamb"])
def test_the_defaults_are_safe_for_each_optimizer(optimizer, tmp_path):
    single, half = (tiny(tmp_path / p, f"optimizer={optimizer}", f"precision={p}") for p in ("fp32", "fp16_sr"))
    assert half.column("train_loss") == pytest.approx(single.column("train_loss"), abs=0.05)
    assert half.summary["saturated_steps"] == 0


def test_every_key_takes_effect(tmp_path):
    changes = ["seed=0", "precision.weights=float32", "precision.accumulators=float16", "precision.momentum=float16"]
    changes += ["precision.stochastic_rounding=true", "precision.partials=half", "precision.loss_scale=0.01"]
    common = ["precision=fp16", "ipu=pipeline2", "max_steps=3"]
    runs = [tiny(tmp_path / str(index), *common, change) for index, change in enumerate(changes)]
    assert len({run.summary["val_loss"] for run in runs}) == len(changes)


def test_the_automatic_scale_is_logged(tmp_path):
    scales = tiny(tmp_path, "precision=fp16", "precision.loss_scale=auto", "ipu.device_iterations=3").column(
        "loss_scale"
    )
    assert scales[:3] == [256, 512, 1024]
    assert {after / before for before, after in zip(scales, scales[1:])} <= {0.5, 2}


def test_saturation_is_reported_or_trapped(tmp_path, capsys):
    overflowing = ["precision=fp16", "precision.loss_scale=1e9", "max_steps=2"]
    quiet = tiny(tmp_path / "quiet", *overflowing)
    assert (quiet.code, quiet.summary["saturated_steps"]) == (0, 2)
    assert "gradients saturated at step 1" in capsys.readouterr().err
    trapped = tiny(tmp_path / "trapped", *overflowing, "precision.exceptions=true")
    assert (trapped.code, trapped.summary["status"]) == (1, "diverged")
    assert "float16 overflow" in capsys.readouterr().err


def test_exceptions_leave_a_healthy_run_alone(tmp_path):
    plain, checked = (
        tiny(tmp_path / on, "precision=fp16_sr", f"precision.exceptions={on}") for on in ("false", "true")
    )
    assert checked.column("train_loss") == plain.column("train_loss")
