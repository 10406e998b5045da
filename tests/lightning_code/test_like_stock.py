"""Ordinary modules give stock Lightning's weights and logged values."""

import pytest
from helpers import assert_close
from stock import ours, pair, stock

LAYOUTS = {
    "one stage": ([], 1),
    "two stages": (["ipu.stages=2", "ipu.gradient_accumulation=3"], 3),
    "replicas": (["ipu.replicas=2", "ipu.gradient_accumulation=2"], 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["Classifier", "Autoencoder", "Regressor"])
def test_weights_and_logged_values(name, layout, tmp_path):
    settings, accumulation = LAYOUTS[layout]
    module, expected, _ = stock(*pair(name), accumulate_grad_batches=accumulation)
    run, logged = ours(tmp_path, *pair(name), *settings)
    assert run.code == 0
    assert_close(run.weights, dict(module.state_dict()))
    assert logged == [pytest.approx(each, abs=1e-5) for each in expected]
    scored = [line for line in run.metrics if any(key.startswith("val_") for key in line)]
    for line, values in zip(scored, expected):
        wanted = {key.replace("/", "_"): value for key, value in values.items() if key.startswith("val")}
        assert {key: line[key] for key in line if key.startswith("val_")} == pytest.approx(wanted, abs=1e-5)
    assert len(scored) == 4
