"""Hugging Face's library for IPUs, as it is on PyPI. `make test-optimum` installs it and runs this."""

import json
from pathlib import Path

import pytest
from helpers import python


@pytest.mark.long
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 2e-3)])
def test_optimum_graphcore_fine_tunes_and_evaluates_a_bert(precision, tolerance, tmp_path):
    result = python("-m", "ipu_core", "run", Path(__file__).with_name("optimum_bert.py"), precision, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["losses"][0] > 0.6 and found["losses"][-1] < 0.2
    assert found["eval_accuracy"] > 0.95
    assert found["eval_loss"] == pytest.approx(found["host_loss"], abs=tolerance)
    assert found["scores"] == pytest.approx(found["host_scores"], abs=5e-3)  # A pipeline is in float16.
