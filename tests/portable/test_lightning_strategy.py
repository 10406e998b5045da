import copy
import json
import os

import pytest
import pytorch_lightning as pl
import torch
from helpers import assert_same_weights, batch, mlp, options, plain_call
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch.utils import data

from ipu_core.portable import poptorch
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
    return pl.Trainer(**{"accelerator": "ipu", "devices": 1, "max_epochs": 2, **quiet, **kwargs})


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


class Lbfgs(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class Transferring(Module):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


@pytest.mark.parametrize(
    ("module", "kwargs", "message"),
    [
        (Logging, {}, "self.log"),
        (Skipping, {}, "must return its loss"),
        (TwoOptimizers, {}, "one optimiser|multiple optimizers"),
        (Module, dict(gradient_clip_val=1.0), "max_grad_norm"),
        (Lbfgs, {}, "LBFGS"),
        (Transferring, {}, "transfer_batch_to_device"),
        (Module, dict(callbacks=[pl.callbacks.GradientAccumulationScheduler({1: 2})]), "vary by epoch"),
        (Module, dict(accelerator="cpu", strategy=IPUStrategy()), 'accelerator="ipu"'),
        (Module, dict(strategy=pl.strategies.SingleDeviceStrategy()), "strategy=IPUStrategy"),
    ],
)
def test_refusals(module, kwargs, message):
    with pytest.raises((MisconfigurationException, RuntimeError), match=message):
        trainer(**kwargs).fit(module(), data.DataLoader(data.TensorDataset(*batch(4))))


def loader(rows, batch_size=2):
    return data.DataLoader(data.TensorDataset(*batch(rows)), batch_size=batch_size)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.x, self.y = batch(9)

    def train_dataloader(self):
        return data.DataLoader(data.TensorDataset(self.x, self.y), batch_size=2)

    val_dataloader = test_dataloader = train_dataloader

    def predict_dataloader(self):
        return poptorch.DataLoader(options(replicas=2), data.TensorDataset(self.x, self.y), batch_size=2)


class Evaluating(Module):
    def validation_step(self, batch, batch_idx):
        assert (type(batch), batch_idx.shape, len(batch[0])) == (tuple, (1,), 2)
        return self.model(*batch)[0]

    test_step = validation_step

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        assert sum(each.isAttachedToDevice() for each in self.trainer.strategy.poptorch_models.values()) == 1
        assert outputs.shape == (2,)
        self.log("loss", outputs.mean())

    on_test_batch_end = on_validation_batch_end


def test_every_stage_runs_with_a_data_module_callbacks_and_logging_in_hooks(tmp_path):
    module, source = Evaluating(), Data()
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    fitted = trainer(devices=2, callbacks=[best], enable_checkpointing=True)
    fitted.fit(module, source)
    assert (type(fitted.strategy), fitted.num_devices, fitted.global_step) == (IPUStrategy, 2, 4)
    assert not any(each.isCompiled() for each in fitted.strategy.poptorch_models.values())

    # The ninth row is dropped, in evaluation too.
    loss, logits = module.model(source.x[:8], source.y[:8])
    assert best.best_model_score.item() == pytest.approx(loss.item())
    assert fitted.validate(module, source, verbose=False) == [{"loss": pytest.approx(loss.item())}]
    torch.testing.assert_close(torch.cat(fitted.predict(module, source)), logits)
    assert fitted.test(Evaluating(), datamodule=source, ckpt_path=best.best_model_path, verbose=False) == [
        {"loss": pytest.approx(loss.item())}
    ]


def test_a_checkpoint_carries_the_devices_optimizer_state(tmp_path):
    class WithMoments(Module):
        def configure_optimizers(self):
            return poptorch.optim.Adam(self.parameters(), lr=0.1)

    rows, unbroken = loader(4), WithMoments()
    first, resumed = copy.deepcopy(unbroken), WithMoments()
    trainer().fit(unbroken, rows)
    stopped = trainer(max_epochs=1)
    stopped.fit(first, rows)
    stopped.save_checkpoint(tmp_path / "one.ckpt")
    trainer().fit(resumed, rows, ckpt_path=tmp_path / "one.ckpt")
    assert_same_weights(resumed, unbroken, tolerance=0)


def test_options_that_it_builds_and_that_it_is_given(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    built = trainer(devices="auto").strategy.training_opts
    assert (built.replication_factor, built.random_seed) == (4, 7)
    given = options(iterations=5, replicas=2)
    strategy = trainer(accelerator="auto", strategy=IPUStrategy(device_iterations=3, training_opts=given)).strategy
    assert strategy.training_opts is given
    assert (strategy.inference_opts.replication_factor, strategy.inference_opts.device_iterations) == (2, 3)


@pytest.mark.parametrize(
    ("precision", "inputs", "weights"), [("16-mixed", torch.half, torch.float), ("16-true", torch.float, torch.half)]
)
@pytest.mark.lax
def test_half_precision_casts_the_inputs_or_the_module(precision, inputs, weights):
    if precision == "16-true" and pl.__version__.startswith("2.0."):
        pytest.skip("Lightning 2.0 has no such precision")
    module, rows = Module(), loader(4)
    before = copy.deepcopy(module.model.net[0].weight)
    fitted = trainer(precision=precision)
    fitted.fit(module, rows)
    assert (fitted.predict(module, rows)[0].dtype, module.model.net[0].weight.dtype) == (inputs, weights)
    assert (module.model.net[0].weight - before).abs().max() > 1e-3


@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
def test_other_precisions_are_refused(precision):
    with pytest.raises(ValueError, match="16-mixed") as refusal:
        trainer(precision=precision)
    assert isinstance(refusal.value, MisconfigurationException)


def test_options_that_are_read_early_still_accumulate():
    fitted = trainer(accumulate_grad_batches=2, max_epochs=1)
    early = fitted.strategy.training_opts
    fitted.fit(Module(), loader(8))
    assert (early.Training.gradient_accumulation, fitted.global_step) == (2, 2)


def test_a_batch_sampler_needs_a_single_replica():
    x, y = batch(4)
    rows, module = data.DataLoader(data.TensorDataset(x, y), batch_sampler=[[3, 2], [1, 0]]), Module()
    predicted = trainer(strategy=IPUStrategy(device_iterations=2)).predict(module, rows)
    torch.testing.assert_close(predicted, [module.model.net(x.flip(0))])
    with pytest.raises(MisconfigurationException, match="batch sampler"):
        trainer(devices=2).fit(module, rows)


def test_overriding_backward_or_zero_grad_is_ignored_with_a_warning():
    class Overriding(Module):
        def backward(self, *args):
            raise AssertionError

        optimizer_zero_grad = configure_gradient_clipping = on_after_backward = backward

    with pytest.warns(UserWarning) as warned:
        trainer(max_epochs=1).fit(Overriding(), loader(2))
    assert sum("has no effect on an IPU" in str(each.message) for each in warned) == 4


def test_autoreport_sets_poplars_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "{}")
    IPUStrategy(autoreport=True, autoreport_dir=str(tmp_path / "report"))
    expected = {"autoReport.all": True, "autoReport.directory": str(tmp_path / "report")}
    assert json.loads(os.environ["POPLAR_ENGINE_OPTIONS"]) == expected
    assert (tmp_path / "report").is_dir()


def test_a_setup_hook_can_plan_its_steps():
    class Planning(Module):
        def setup(self, stage):
            self.plan = self.trainer.accumulate_grad_batches, self.trainer.estimated_stepping_batches

    module, fitted = Planning(), trainer(accumulate_grad_batches=2, max_epochs=1)
    fitted.fit(module, loader(8))
    assert module.plan == (2, fitted.global_step) == (2, 2)
