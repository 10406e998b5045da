"""The choice between the SDK and emulation.

No SDK can be installed here, so a module named `poptorch` that borrows the portable one stands in for it. That
shows which code is chosen, and nothing about hardware.
"""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from helpers import STAND_IN, TINY_DATA, Run, assert_close, python

from ipu_core import backend
from ipu_core.portable.poptorch._host_settings import without_host_settings

HAS_OWN_STRATEGY = hasattr(pl.strategies, "IPUStrategy")
SETTINGS = [*TINY_DATA, "ipu=pipeline2", "ipu.replicas=2", "epochs=2"]


def train_with_sdk(source, folder, *overrides):
    (folder / "sdk").mkdir()
    (folder / "sdk/poptorch.py").write_text(source)
    arguments = [each for each in SETTINGS if each != "device=cpu"] + [*overrides, "hydra.run.dir=run"]
    return with_sdk(folder, "train", *arguments)


def with_sdk(folder, *arguments):
    path = os.pathsep.join(filter(None, [str(folder / "sdk"), os.environ.get("PYTHONPATH")]))
    return python("-m", "ipu_core", *arguments, cwd=folder, env={**os.environ, "PYTHONPATH": path})


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_an_sdk_with_hardware_is_preferred_and_brings_lightnings_own_strategy(trainer, tmp_path):
    result = train_with_sdk(STAND_IN.format(available=True), tmp_path, f"trainer={trainer}", "max_steps=1")
    if trainer == "lightning" and not HAS_OWN_STRATEGY:
        assert (result.returncode, "pytorch-lightning==2.0" in result.stderr) == (2, True)
        return
    assert result.returncode == 0, result.stderr
    assert "through Graphcore's SDK (device=auto)" in result.stdout
    resumed = with_sdk(tmp_path, "resume", "run", "max_steps=null")
    assert resumed.returncode == 0, resumed.stderr
    emulated = Run(tmp_path / "emulated", *SETTINGS)
    assert (tmp_path / "run/model.safetensors").read_bytes() == (emulated.folder / "model.safetensors").read_bytes()


@pytest.mark.skipif(not HAS_OWN_STRATEGY, reason="needs Lightning 2.0")
def test_an_ordinary_module_under_lightnings_own_strategy(tmp_path):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk/poptorch.py").write_text(STAND_IN.format(available=True))
    shutil.copy(Path(__file__).parents[1] / "lightning_code/ordinary.py", tmp_path)
    settings = "model._target_=ordinary.Classifier data._target_=ordinary.Images trainer=lightning optimizer=own "
    settings += "schedule=own epochs=3 ipu.micro_batch=4 ipu.stages=2 ipu.gradient_accumulation=3"
    for device in ("ipu", "cpu"):
        result = with_sdk(tmp_path, "train", *settings.split(), f"device={device}", f"hydra.run.dir={device}")
        assert result.returncode == 0, result.stderr
    on_sdk, emulated = Run.at(tmp_path / "ipu"), Run.at(tmp_path / "cpu")
    assert_close(on_sdk.weights, emulated.weights, 0)
    assert [on_sdk.summary[x] for x in ("val_f1", "test_loss")] == [
        emulated.summary[x] for x in ("val_f1", "test_loss")
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [(STAND_IN.format(available=False), "finds no IPU"), ("raise ImportError('no libpopart')", "no libpopart")],
    ids=["no hardware", "not enabled"],
)
def test_an_unusable_sdk_is_named(source, cause, tmp_path):
    result = train_with_sdk(source, tmp_path, "device=ipu")
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_on_the_sdk_the_custom_op_is_built_for_popart(tmp_path):
    result = train_with_sdk(STAND_IN.format(available=True), tmp_path, "model=leaky_cnn")
    assert (result.returncode, "popart/" in result.stderr) == (2, True)  # Its headers are missing here.


def test_on_the_sdk_the_planner_gets_the_hosts_custom_op(monkeypatch):
    monkeypatch.setattr(backend, "_selected", backend.Device("ipu", "a test"))
    with mock.patch.object(backend, "_load_popart_ops") as popart, mock.patch("torch.ops.load_library") as load:
        backend.load_custom_ops()
    assert popart.called and "custom_ops" in Path(load.call_args[0][0]).name


def test_an_executor_on_a_gpu_asks_for_float32_and_repeatable_kernels(monkeypatch):
    """Only the settings: this needs no GPU, and shows nothing of one."""
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)

    def settings():
        uses_tf32 = cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32
        return uses_tf32, cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()

    with without_host_settings(torch.device("cuda")):
        assert settings() == (False, False, True, True)
    assert settings() == (True, True, False, False) and cudnn.allow_tf32


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_is_refused(tmp_path, capsys):
    assert Run(tmp_path / "run", "device=cuda").code == 2
    assert "sees no GPU" in capsys.readouterr().err
