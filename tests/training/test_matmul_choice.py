"""A run records whose matmul it used, and goes on with that one."""

import json

import pytest
from helpers import TINY_DATA, Run, resume

from ipu_core import numerics
from ipu_core.cli import main
from ipu_core.numerics.rows import choice

pytestmark = pytest.mark.skipif("avx2" not in numerics.available_paths(), reason="our matmul needs AVX2")
LARGE_PRODUCTS = [*TINY_DATA, "model=vit", "model.layers=1", "ipu.micro_batch=32", "ipu.gradient_accumulation=1"]


def weights_of(run):
    assert run.code == 0
    return (run.folder / "model.safetensors").read_bytes()


def test_a_resume_and_an_evaluation_choose_as_the_run_did(tmp_path, monkeypatch, capsys):
    own = Run(tmp_path / "own", *LARGE_PRODUCTS, "max_steps=4")
    monkeypatch.setenv(choice.VARIABLE, "torch")
    unbroken, stopped = (Run(tmp_path / str(steps), *LARGE_PRODUCTS, f"max_steps={steps}") for steps in (4, 2))
    assert (own.summary["matmul"], unbroken.summary["matmul"]) == ("own", "torch")
    assert weights_of(own) != weights_of(unbroken)

    monkeypatch.delenv(choice.VARIABLE)
    assert weights_of(resume(stopped.folder, "max_steps=4")) == weights_of(unbroken)
    assert "may differ" not in "".join(capsys.readouterr())
    assert main(["evaluate", str(unbroken.folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_loss"] == unbroken.summary["val_loss"]
    assert choice.current_matmul() == "own"

    monkeypatch.setenv(choice.VARIABLE, "own")
    assert resume(stopped.folder, "max_steps=5").summary["matmul"] == "own"
    assert "the matmul was torch, and is own" in "".join(capsys.readouterr())


def test_a_run_from_before_the_choice_goes_on_with_torchs():
    with choice.as_recorded({"threads": 1, "fused_micro_batches": 1}):
        assert choice.current_matmul() == "torch"
    with choice.as_recorded({}):  # It took no step.
        assert choice.current_matmul() == "own"


@pytest.mark.parametrize(("value", "message"), [("mkl", "must be own or torch"), ("own", "needs a C++ compiler")])
def test_a_choice_that_cannot_be_met_is_refused(value, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(choice.VARIABLE, value)
    with numerics.use_path("torch"):
        assert Run(tmp_path / "run", *LARGE_PRODUCTS).code == 2
    assert message in capsys.readouterr().err
