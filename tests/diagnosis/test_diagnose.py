"""`ipu-core diagnose`, on small models with a known fault."""

import re

import pytest
import torch
from helpers import Run, strict_json
from torch import nn
from torch.nn import functional as F

from ipu_core.cli import main
from ipu_core.cli.diagnose import _describe
from ipu_core.data.order import training_rows


class Blobs(torch.utils.data.Dataset):
    def __init__(self, split):
        generator = torch.Generator().manual_seed(len(split))
        self.y = torch.arange(640 if split == "train" else 200) % 4
        self.x = torch.randn(len(self.y), 8, generator=generator) + 3 * F.one_hot(self.y, 8)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Scaled(nn.Module):
    """A Linear, whatever the factor, in exact arithmetic."""

    def __init__(self, before, after):
        super().__init__()
        self.linear, self.before, self.after = nn.Linear(16, 16), before, after

    def forward(self, x):
        return (self.linear(x) * self.before - 4 * self.before) * self.after + 4 * self.before * self.after


class Net(nn.Module):
    def __init__(self, before=1.0, after=1.0, norm=False, own=1.0):
        super().__init__()
        self.own = own
        self.stem = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh())
        self.middle = Scaled(before, after)
        self.norm = nn.LayerNorm(16) if norm else nn.Identity()
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.norm(self.middle(self.stem(x)))) * self.own / self.own


@pytest.fixture
def train(tmp_path):
    folder = tmp_path / "conf"
    for group, target in (("model", "Net"), ("data", "Blobs")):
        (folder / group).mkdir(parents=True)
        (folder / group / "own.yaml").write_text(f"_target_: {__name__}.{target}\n")

    def run(name, *overrides):
        own = ["--config-dir", str(folder), "model=own", "data=own"]
        return Run(tmp_path / name, *own, "epochs=2", "optimizer.lr=0.01", "device=cpu", *overrides)

    return run


def diagnosed(run, capsys, *arguments):
    capsys.readouterr()
    assert main(["diagnose", str(run.folder), "--trust-code", "--json", *arguments]) == 0
    result = strict_json(capsys.readouterr().out)
    return result, {layer["name"]: layer for layer in result["layers"]}


@pytest.mark.parametrize(
    ("model", "share", "held"),
    [
        (["before=1e6", "after=1e-6"], "saturated", "middle:float32"),
        (["before=1e-9", "after=1e9"], "flushed", "middle:float32"),
        pytest.param(["after=1e7", "norm=true"], "saturated", "middle:float32,norm:float32", marks=pytest.mark.long),
    ],
)
def test_it_names_the_faulty_layer_and_its_overrides_restore_the_accuracy(model, share, held, train, capsys):
    model = [f"+model.{each}" for each in model]
    broken = train("broken", *model, "precision=fp16")
    assert f"diagnose {broken.folder} --trust-code" in "".join(capsys.readouterr())
    result, layers = diagnosed(broken, capsys)
    assert max(layers, key=lambda name: layers[name]["forward"][share]) == "middle"
    assert "It begins in middle" in result["advice"][1]
    assert result["overrides"] == [f"+precision.layers={{{held}}}"]
    mended, exact = train("mended", *model, "precision=fp16", *result["overrides"]), train("exact", *model)
    accuracies = [each.summary["val_accuracy"] for each in (broken, mended, exact)]
    assert accuracies[0] < 0.5 and accuracies[2] > 0.9 and abs(accuracies[1] - accuracies[2]) <= 0.02


@pytest.mark.parametrize("scale", ["1e-7", pytest.param("1e12", marks=pytest.mark.long)])
def test_a_wrong_loss_scale_is_mended_without_any_layer(scale, train, capsys):
    result, _ = diagnosed(train("run", "precision=fp16", f"precision.loss_scale={scale}", "max_steps=2"), capsys)
    (override,) = result["overrides"]
    assert (
        override.startswith("precision.loss_scale=")
        and result["worst_error"] > 0.5 > 0.01 > result["worst_error_after"]
    )
    mended = train("mended", "precision=fp16", override).summary
    assert mended["val_accuracy"] > 0.9 and not mended["saturated_steps"]


def test_the_advice_keeps_the_precision_that_was_tried(train, capsys):
    result, _ = diagnosed(train("run", "max_steps=2"), capsys, "precision=fp16", "precision.loss_scale=1e-7")
    assert [each.partition("=")[0] for each in result["overrides"]] == ["precision", "precision.loss_scale"]
    assert result["overrides"][0] == "precision=fp16" and "1e-7" not in result["overrides"][1]


def test_a_run_that_diverged_before_any_checkpoint_is_replayed_from_its_first_weights(train, capsys):
    run = train("run", "+model.before=1e6", "+model.after=1e-6", "precision=fp16", "precision.exceptions=true")
    assert run.summary["status"] == "diverged" and "diagnose" in capsys.readouterr().err
    result, _ = diagnosed(run, capsys)
    assert (result["weights"], result["overrides"]) == ("the first weights", ["+precision.layers={middle:float32}"])


def test_a_sound_run_needs_no_change_and_its_figures_are_right(train, capsys):
    run = train("run", "max_steps=2")
    result, layers = diagnosed(run, capsys, "precision=mixed", "--batches", "1")
    assert result["overrides"] == [] and all(0 < layers[name]["gradient_error"] < 0.01 for name in ("stem.0", "head"))

    linear, x = nn.Linear(8, 16), Blobs("train").x[training_rows(640, 0, 0)[:32]]
    linear.load_state_dict({name: run.weights[f"stem.0.{name}"] for name in ("weight", "bias")})
    halved = F.linear(*(each.half().float() for each in (x, linear.weight, linear.bias))).half().float()
    assert layers["stem.0"]["output_error"] == pytest.approx(
        ((halved - linear(x)).norm() / linear(x).norm()).item(), 0.01
    )

    page = (run.folder / "numerics.html").read_text()
    assert result["page"] == str(run.folder / "numerics.html") and "<svg" in page and "stem.0" in page


@pytest.mark.lax
@pytest.mark.long
def test_it_counts_the_operands_of_products_and_prints_a_table(train, capsys):
    run = train("run", "precision=mxfp4", "max_steps=2")
    capsys.readouterr()
    assert main(["diagnose", str(run.folder), "--trust-code", "--tolerance", "0.05"]) == 0
    out = capsys.readouterr().out
    saturated, flushed = map(float, re.search(r"^head +([\d.]+)% +([\d.]+)%", out, re.MULTILINE).groups())
    assert 0 < saturated < 25 and 1 < flushed < 50
    assert "head:float32}'\n\nlayer " in out and "after scaling" in (run.folder / "numerics.html").read_text()


@pytest.mark.long
def test_a_fault_in_the_models_own_forward_needs_the_whole_model(train, capsys):
    run = train("run", "precision=fp16", "+model.own=1e7", "max_steps=2")
    assert diagnosed(run, capsys)[0]["overrides"] == ["+precision.layers={*:float32}"]


def test_bad_arguments_are_refused(train, capsys):
    folder = str(train("run", "max_steps=1").folder)
    refusals = {
        (): "--trust-code",
        ("--trust-code", "--batches", "0"): "--batches must be from 1",
        ("--trust-code", "--tolerance", "nan"): "--tolerance must be",
        ("--trust-code", "optimizer.lr=1"): "cannot change optimizer.lr",
        ("--trust-code", "--checkpoint", "nine"): "no usable checkpoint",
    }
    for arguments, message in refusals.items():
        assert main(["diagnose", folder, *arguments]) == 2
        assert message in capsys.readouterr().err


def test_the_advice_comes_before_a_short_table_that_has_the_layer_it_names():
    figures = {"saturated": 0, "flushed": 0, "output_error": 0, "has_gradient": True}
    layers = [{"name": f"block.{n}", "gradient_error": 1 - n / 100, **figures} for n in range(60)]
    result = {"batches": 4, "micro_batch": 8, "weights": "run", "loss_scale": 1, "tolerance": 0.2, "notes": []}
    advice = {"advice": ["It begins in block.50, whose gradients underflow."], "overrides": ["precision=mixed"]}
    lines = list(_describe({**result, **advice, "layers": layers, "page": None}))
    assert lines[2:5] == [*advice["advice"], "Add to the run's command line:", "  precision=mixed"]
    assert lines[6].startswith("The worst 10 of 60 layers")
    assert [line.split()[0] for line in lines[8:]] == [f"block.{n}" for n in (*range(9), 50)]
