"""An instance of a module, given to `ipu_core.train`."""

import ordinary
import pytest

import ipu_core

SETTINGS = ["trainer=lightning", "optimizer=own", "schedule=own", "epochs=1", "ipu.micro_batch=4", "device=cpu"]


@pytest.mark.parametrize(("kind", "data"), [(ordinary.Autoencoder, None), (ordinary.Regressor, ordinary.Table())])
def test_its_loaders_metrics_and_setup(kind, data, tmp_path):
    run = ipu_core.train(*SETTINGS, f"hydra.run.dir={tmp_path}", model=kind(), data=data)
    assert run.summary["steps"] == 12
    assert isinstance(run.model(), kind)
