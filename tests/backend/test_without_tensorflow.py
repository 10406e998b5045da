"""What holds for `trainer=tensorflow` before TensorFlow is imported."""

import importlib.util

import pytest
from helpers import TINY_DATA, Run, python

from ipu_core.backend import tensorflow


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=leaky_cnn", "model._target_=ipu_core.models.LeakyCNN"),
        ("ipu=pipeline4 ipu.gradient_accumulation=7", "Use 8"),
        ("task._target_=mine.task", "task._target_=mine.task"),
        ("task=regression", "honour task=regression"),
        ("task=multilabel", "honour task=multilabel"),
        ("data=table data.root=a.csv data.target=b", "honour data=table"),
        ("optimizer._target_=torch.optim.AdamW", "optimizer._target_=torch.optim.AdamW"),
        ("ipu=pipeline2 ipu.recomputation=layers", "ipu.recomputation=layers"),
        ("ipu=pipeline2 ipu.memory_proportion=[0.1,0.2]", "ipu.memory_proportion"),
        ("ipu.executable_cache=cache", "ipu.executable_cache"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(overrides, message, tmp_path, capsys):
    assert Run(tmp_path / "run", "trainer=tensorflow", *overrides.split()).code == 2
    assert message in capsys.readouterr().err


def test_a_missing_tensorflow_says_how_to_install_it(tmp_path, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tensorflow" else find_spec(name))
    monkeypatch.setattr(tensorflow, "load", tensorflow.load.__wrapped__)
    assert Run(tmp_path / "run", "trainer=tensorflow").code == 2
    assert "ipu-core[tensorflow]" in capsys.readouterr().err


def test_no_other_trainer_imports_it(tmp_path):
    script = f"""
import sys
from ipu_core.cli import main
assert main(["train", "max_steps=1", "trainer=lightning", *{TINY_DATA}]) == 0
print("tensorflow" in sys.modules)
"""
    assert python("-c", script, cwd=tmp_path).stdout.endswith("False\n")
