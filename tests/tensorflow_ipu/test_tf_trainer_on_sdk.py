"""`trainer=tensorflow` against the SDK's rules, and with the portable module in the SDK's place."""

import importlib.machinery
import importlib.util
import sys
import types

import numpy as np
import pytest
from helpers import TINY_DATA, Run
from tf_helpers import ipu, tf

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.portable.tensorflow import _read_ahead
from ipu_core.portable.tensorflow._compiler import program
from ipu_core.portable.tensorflow._system import system

SMALL = [*TINY_DATA, "trainer=tensorflow", "optimizer=plain_sgd", "ipu.micro_batch=4", "max_steps=3"]
PIPELINE = ["ipu.stages=3", "ipu.gradient_accumulation=6"]


def train(folder, *overrides):
    run = Run(folder, *SMALL, *overrides)
    assert (run.code, run.summary["steps"], run.summary["val_samples"]) == (0, 3, 37)
    return run


@pytest.fixture
def variables_anywhere(monkeypatch):
    """So that a test fails by its own rule."""
    monkeypatch.setattr(program, "require_on_ipu", lambda *arguments: None)


@pytest.fixture
def sdk(monkeypatch):
    """It has `sdk.attached` IPUs, and fails as the SDK does when it is asked for more."""

    class IPUConfig(ipu.config.IPUConfig):
        def configure_ipu_system(self, device="cpu"):
            if self.auto_select_ipus > module.attached:
                raise tf.errors.InvalidArgumentError(None, None, f"Only {module.attached} are here.")
            super().configure_ipu_system(device)

    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("tensorflow.python.ipu", None))
    vars(module).update({name: getattr(ipu, name) for name in ipu.__all__}, attached=4)
    module.config = types.SimpleNamespace(**{**vars(ipu.config), "IPUConfig": IPUConfig})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_the_infeed_never_waits_for_a_later_call(variables_anywhere, monkeypatch, tmp_path):
    monkeypatch.setattr(_read_ahead, "PATIENCE_SECONDS", 10)
    train(tmp_path)


def test_the_variables_are_on_the_ipu(tmp_path):
    train(tmp_path, "optimizer=sgd", "precision=mixed")


def test_a_pipeline_can_inspect_the_optimiser(variables_anywhere, tmp_path):
    train(tmp_path, "ipu=pipeline2")


def test_three_stages_ask_for_four_ipus(sdk, tmp_path):
    on_sdk = train(tmp_path / "sdk", *PIPELINE, "device=auto")
    assert (on_sdk.summary["device"], system.settings.ipus) == ("ipu", (4,))
    assert on_sdk.column("train_loss") == train(tmp_path / "emulated", *PIPELINE).column("train_loss")


def test_without_hardware_auto_emulates_and_ipu_is_refused(sdk):
    assert backend.select("auto", tensorflow=True).kind == "ipu"
    sdk.attached = 0
    device = backend.select("auto", tensorflow=True)
    assert device.emulated and "the SDK finds no IPU (Only 0 are here.)" in device.reason
    with pytest.raises(InputError, match="the SDK finds no IPU"):
        backend.select("ipu", tensorflow=True)


def test_too_few_ipus_are_a_clear_error(sdk, tmp_path, capsys):
    assert Run(tmp_path, *SMALL, *PIPELINE, "ipu.replicas=2", "device=ipu").code == 2
    assert "needs 8 IPUs" in capsys.readouterr().err


ONLY_EMULATED = [("ipu.replicas=3", "Use 2 or 4"), ("ipu.optimizer_sharding=true", "Use ipu.optimizer_state=off_chip")]


@pytest.mark.parametrize(("setting", "remedy"), ONLY_EMULATED)
def test_strict_mode_refuses_a_layout_that_only_the_emulation_runs(setting, remedy, tmp_path, capsys):
    assert Run(tmp_path, *SMALL, setting).code == 2
    assert remedy in capsys.readouterr().err


@pytest.mark.lax
@pytest.mark.parametrize(("setting", "remedy"), ONLY_EMULATED)
def test_otherwise_the_emulation_warns_once_and_the_sdk_refuses(setting, remedy, sdk, tmp_path, capsys):
    train(tmp_path / "emulated", setting)
    printed = capsys.readouterr().err
    assert printed.count("would fail on Graphcore's SDK") == printed.count(remedy) == 1
    assert Run(tmp_path / "sdk", *SMALL, setting, "device=ipu").code == 2
    assert remedy in capsys.readouterr().err


def test_an_infeed_that_is_read_far_ahead_loses_no_rows_and_no_error():
    from ipu_core.trainers.tensorflow_feed import Feed

    def calls():
        yield from ([np.int32([2 * call, 2 * call + 1])] for call in range(3))
        raise OSError("A broken image.")

    feed = Feed([tf.TensorSpec((), tf.int32)])
    for _ in range(2):
        arrivals = feed.serve(calls())
        next(arrivals)
        assert [int(each) for (each,) in feed.queue._iterator] == list(range(6))
        assert [next(arrivals), next(arrivals)] == [None, None]
        with pytest.raises(OSError, match="broken image"):
            next(arrivals)
