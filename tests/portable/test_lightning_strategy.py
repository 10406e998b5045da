import copy

import pytest
import pytorch_lightning as pl
import torch
from helpers import assert_same_weights, batch, mlp, plain_call
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils import data

from ipu_core.portable.lightning import IPUStrategy

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec)")


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = mlp()

    def training_step(self, batch, batch_idx):
        return self.model(*batch)[0]

    def predict_step(self, batch, batch_idx):
        return self.model.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def trainer(**kwargs):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    return pl.Trainer(
        **{"accelerator": "ipu", "devices": 1, "strategy": IPUStrategy(), "max_epochs": 2, **quiet, **kwargs}
    )


def test_the_trainers_arguments_become_options():
    module, (x, y) = Module(), batch(24)
    reference = copy.deepcopy(module.model)
    loader = data.DataLoader(data.TensorDataset(x, y), batch_size=2)
    fitted = trainer(devices=2, accumulate_grad_batches=3, strategy=IPUStrategy(device_iterations=2))
    fitted.fit(module, loader)
    for rate in (0.1, 0.05):
        plain_call(reference, torch.optim.SGD(reference.parameters(), lr=rate), x, y, iterations=2, micro_batches=6)
    assert_same_weights(module.model, reference)
    torch.testing.assert_close(torch.cat(fitted.predict(module, loader)), reference.net(x))


class Logging(Module):
    def training_step(self, batch, batch_idx):
        self.log("loss", super().training_step(batch, batch_idx))


class Skipping(Module):
    def training_step(self, batch, batch_idx):
        return None


class TwoOptimizers(Module):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), lr=0.1) for _ in range(2)]


@pytest.mark.parametrize(
    ("module", "kwargs", "message"),
    [
        (Logging, {}, "self.log"),
        (Skipping, {}, "must return its loss"),
        (TwoOptimizers, {}, "one optimiser|multiple optimizers"),
        (Module, dict(gradient_clip_val=1.0), "max_grad_norm"),
        (Module, dict(precision="64-true"), "precision=32"),
        (Module, dict(accelerator="cpu"), 'accelerator="ipu"'),
        (Module, dict(strategy=pl.strategies.SingleDeviceStrategy()), "strategy=IPUStrategy"),
    ],
)
def test_refusals(module, kwargs, message):
    with pytest.raises((MisconfigurationException, RuntimeError), match=message):
        trainer(**kwargs).fit(module(), data.DataLoader(data.TensorDataset(*batch(4))))
