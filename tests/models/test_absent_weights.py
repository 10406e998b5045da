"""A model that has left some weights to other processes."""

import io
import types

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, config_of, two_layer_vit
from torch import nn

from ipu_core import backend, processes
from ipu_core.assembly.components import build_data
from ipu_core.assembly.network import build_network
from ipu_core.config import InputError
from ipu_core.config.steps import Steps
from ipu_core.models.absent import give_up
from ipu_core.portable import poptorch
from ipu_core.trainers import LightningTrainer, PopTorchTrainer

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a newer torch")


def test_a_weight_that_is_given_up_frees_its_memory_and_cannot_be_read():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    old = model[2].weight = model[0].weight
    give_up(model, ["0.weight"])
    with torch._C.DisableTorchFunction():
        assert old.untyped_storage().nbytes() == 0
    assert model[2].weight is model[0].weight and model[0].weight.shape == (3, 3) and model[0].weight.requires_grad
    weight = model[0].weight
    assert old.shape == (3, 3)
    through_old = (old.norm, lambda: torch.cat([torch.ones(3, 3), old]))  # As a plain list would keep it.
    reads = (weight.norm, lambda: torch.ones(3, 3).copy_(weight), lambda: torch.save(weight, io.BytesIO()))
    for read in (*reads, *through_old):
        with pytest.raises(poptorch.Error, match=r"0\.weight is read in a process that does not hold it"):
            read()


class Unreadable(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if any(map(backend.is_absent, args)):
            return NotImplemented
        raise AssertionError(f"{function} read a weight of another process.")


def test_only_its_own_weights_are_loaded():
    config = config_of(*TINY_DATA, *TINY_VIT)
    data = build_data(config)
    weights = build_network(config.model, 1, data).model.state_dict()
    others = [name for name in weights if name.startswith(("layers.1.", "head."))]
    guarded = {name: torch.Tensor._make_wrapper_subclass(Unreadable, weights[name].shape) for name in others}
    loaded = build_network(config.model, 2, data, {**weights, **guarded}, others=others).model.state_dict()
    assert [name for name, each in loaded.items() if backend.is_absent(each)] == others
    assert all(torch.equal(loaded[name], weights[name]) for name in weights if name not in others)


def own_blocks(channels, image_size, classes):
    model = two_layer_vit(channels, image_size, classes)
    poptorch.BeginBlock(model.layers[0].mlp, ipu_id=1)
    return model


@pytest.mark.parametrize(
    ("trainer", "overrides", "cause"),
    [
        (PopTorchTrainer, ["model._target_=test_absent_weights.own_blocks"], "must know which stage uses each weight"),
        (
            LightningTrainer,
            [*TINY_VIT, "trainer=lightning", "+callbacks.saver._target_=pytorch_lightning.callbacks.ModelCheckpoint"],
            "ModelCheckpoint saves the model from one process",
        ),
    ],
)
def test_what_needs_all_weights_in_one_process_is_refused(trainer, overrides, cause, monkeypatch):
    monkeypatch.setattr(processes, "across_stages", lambda: types.SimpleNamespace(rank=0, size=2))
    config = config_of(*TINY_DATA, "ipu.stages=2", "ipu.gradient_accumulation=3", *overrides)
    data = build_data(config)
    with pytest.raises(InputError, match=cause):
        trainer(config, data, Steps(config, len(data.train)))
