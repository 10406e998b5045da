"""Two processes give a LightningModule's weights and logged values as one does."""

from pathlib import Path

import pytest
from helpers import Run, assert_close
from launching import as_open_mpi_would, command, commands


@pytest.mark.parametrize("name", ["Classifier", pytest.param("Regressor", marks=pytest.mark.long)])
def test_metrics_and_lists_see_every_sample_once(name, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "lightning_code")
    monkeypatch.syspath_prepend(Path.cwd())
    from stock import overrides, pair

    settings = [each for each in overrides(*pair(name)) if "callbacks" not in each] + ["ipu.replicas=2"]
    run = command("train", *settings, f"hydra.run.dir={tmp_path / 'two'}")
    with as_open_mpi_would(2, *commands(run), cwd=Path.cwd()) as processes:
        processes.expect(0, 0)
    two, one = Run.at(tmp_path / "two"), Run(tmp_path / "one", *settings)
    assert_close(two.weights, one.weights)
    for column in (each for each in one.metrics[-1] if each.startswith(("train_", "val_"))):
        assert_close(two.column(column), one.column(column))
