"""The PyTorch trainers keep each of the SDK's rules, through the real command."""

import json
import sys
import types
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY_DATA, TINY_VIT, Run, resume
from torch import nn
from torch.nn import functional as F

from ipu_core import backend
from ipu_core.cli import main
from ipu_core.portable import lightning, poptorch
from ipu_core.portable.poptorch import _executor

SHORT = [*TINY_DATA, "data.train_samples=64", "epochs=2"]
TRAINERS = ["trainer=poptorch", "trainer=lightning"]


@pytest.fixture
def sdk(monkeypatch):
    """The portable PopTorch in the SDK's place, with an IPU."""
    module = types.ModuleType("poptorch")
    vars(module).update(vars(poptorch), ipuHardwareIsAvailable=lambda: True)
    monkeypatch.setitem(sys.modules, "poptorch", module)
    monkeypatch.setattr(backend, "ipu_strategy", lambda package: lightning.IPUStrategy)
    return [each for each in SHORT if each != "device=cpu"]


def before_lowering(action):
    """Lowering stands for Poplar's compilation, which comes after the hooks."""
    program = _executor.Program

    def acting(*args):
        action()
        return program(*args)

    return mock.patch.object(_executor, "Program", acting)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_all_of_compiling_counts_as_compile_time(trainer, tmp_path):
    clock = [0.0]

    def now():
        clock[0] += 1e-6
        return clock[0]

    def take_an_hour():
        clock[0] += 3600

    with before_lowering(take_an_hour), mock.patch("time.perf_counter", now):
        run = Run(tmp_path / "run", *SHORT, trainer)
    assert run.code == 0
    assert run.summary["compile_seconds"] == pytest.approx(2 * 3600, abs=1) and run.summary["train_seconds"] < 1


@pytest.mark.parametrize("trainer", TRAINERS)
def test_poplars_errors_are_recognised(trainer, tmp_path, capsys):
    def run_out_of_memory():
        raise poptorch.Error("Out of memory on tile 0", type="poplar_graph_memory_allocation_error")

    with before_lowering(run_out_of_memory):
        assert Run(tmp_path / "run", *SHORT, trainer).code == 2
    assert "The model cannot be compiled: Out of memory on tile 0" in capsys.readouterr().err


@pytest.mark.parametrize("trainer", TRAINERS)
def test_mixed_precision_casts_the_weights(trainer, tmp_path):
    run = Run(tmp_path / "run", *SHORT, *TINY_VIT, trainer, "precision=mixed")
    assert run.code == 0 and {each.dtype for each in run.weights.values()} == {torch.float32}


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1200, 10)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.linear(batch[0].flatten(1)), batch[1])

    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self.linear(batch[0].flatten(1)), batch[1])


def test_a_lightning_module_gets_its_pixels_normalised_on_the_ipu(tmp_path):
    module = [*SHORT, "trainer=lightning", f"model._target_={__name__}.Module", "optimizer=sgd"]
    by_channel = Run(tmp_path / "a", *module, "data.mean=[0.5,0.5,0.5]", "data.std=[0.25,0.25,0.25]")
    by_number = Run(tmp_path / "b", *module, "data.mean=0.5", "data.std=0.25")
    assert by_channel.code == 0
    assert by_channel.column("train_loss") == pytest.approx(by_number.column("train_loss"))


class Nested(torch.utils.data.Dataset):
    def __init__(self, split, pickles=True):
        self.transform = abs if pickles else lambda value: abs(value)

    def __len__(self):
        return 64

    def __getitem__(self, row):
        inputs = {"a": torch.full((2,), self.transform(row / 64)), "b": (torch.ones(1), torch.zeros(1))}
        return dict(reversed(inputs.items())) if row % 3 == 1 else inputs, row % 2


class OfNested(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, a, b):
        return super().forward(torch.cat([a, *b], dim=1))


def of_nested(model, batch):
    return F.cross_entropy(model(**batch[0]), batch[1], reduction="none")


def nested(folder, *overrides):
    (folder / "conf/data").mkdir(parents=True, exist_ok=True)
    (folder / "conf/data/nested.yaml").write_text(f"_target_: {__name__}.Nested")
    settings = ["data=nested", f"model._target_={__name__}.OfNested", "ipu.micro_batch=4", "epochs=1"]
    settings.append(f"task._target_={__name__}.of_nested")
    return Run(folder / f"run{len(overrides)}", f"--config-dir={folder}/conf", *settings, *overrides)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_nested_samples_load_asynchronously(trainer, tmp_path):
    ahead, in_turn = nested(tmp_path, trainer, "ipu.async_loading=true"), nested(tmp_path, trainer)
    assert ahead.code == 0 and ahead.column("train_loss") == in_turn.column("train_loss")


def test_a_dataset_that_does_not_pickle_is_refused_before_the_run_starts(tmp_path, capsys):
    run = nested(tmp_path, "ipu.async_loading=true", "+data.pickles=false")
    assert run.code == 2 and not (run.folder / "summary.json").exists()
    assert "ipu.async_loading=true needs data that can be pickled" in capsys.readouterr().err


@pytest.mark.lax
def test_without_strict_mode_it_loads_with_one_warning(tmp_path, capsys):
    assert nested(tmp_path, "ipu.async_loading=true", "+data.pickles=false").code == 0
    assert "".join(capsys.readouterr()).count("would fail on Graphcore's SDK") == 1


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_resume_on_the_sdk_restores_the_random_state(trainer, sdk, tmp_path):
    settings = [*sdk, *TINY_VIT, "model.dropout=0.3", trainer]
    whole, broken = Run(tmp_path / "whole", *settings), Run(tmp_path / "broken", *settings, "max_steps=1")
    assert resume(broken.folder, "max_steps=null").code == 0 and broken.summary["device"] == "ipu"
    assert broken.column("train_loss") == whole.column("train_loss")


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_new_rate_is_sent_only_to_an_attached_model(trainer, tmp_path):
    """On attaching, the SDK writes back the optimiser's saved settings, over any that were sent before."""
    send, attached = poptorch.PoplarExecutor.setOptimizer, []

    def noting(executor, optimizer):
        attached.append(executor.isAttachedToDevice())
        send(executor, optimizer)

    with mock.patch.object(poptorch.PoplarExecutor, "setOptimizer", noting):
        Run(tmp_path / "run", *SHORT, trainer)
    assert attached == [False, False, True, True, True]  # The constructor's and the first step's come before compiling.


class Triangular(nn.Linear):
    def __init__(self):
        super().__init__(1200, 10)

    def forward(self, images):
        return super().forward(images.tril().flatten(1))


LACKING = [*SHORT, f"model._target_={__name__}.Triangular"]
NAMED = f"PopTorch cannot run aten::tril, at {__file__}:{Triangular.forward.__code__.co_firstlineno + 1}."


@pytest.mark.lax
@pytest.mark.parametrize(("setting", "code"), [("seed=0", 0), ("ipu.strict=true", 2), ("require.fits=true", 3)])
def test_the_plan_and_a_run_name_an_operation_that_poptorch_lacks(setting, code, tmp_path, capsys):
    assert main(["plan", *LACKING, setting]) == code
    assert NAMED in "".join(capsys.readouterr())
    run = Run(tmp_path / "run", *LACKING, setting)
    assert NAMED in "".join(capsys.readouterr())
    assert (run.code, (run.folder / "metrics.jsonl").exists()) == (code, code == 0)


@pytest.mark.lax
def test_the_plans_json_lists_it(capsys):
    main(["plan", *LACKING, "--json"])
    (listed,) = json.loads(capsys.readouterr().out)["unsupported"]
    assert listed.startswith(NAMED)
