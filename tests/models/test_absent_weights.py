"""A model that has left some weights to other processes."""

import io

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, config_of
from torch import nn

from ipu_core import backend
from ipu_core.assembly.components import build_data
from ipu_core.assembly.network import build_network
from ipu_core.models.absent import give_up
from ipu_core.portable import poptorch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a newer torch")


def test_a_weight_that_is_given_up_frees_its_memory_and_cannot_be_read():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    old = model[2].weight = model[0].weight
    give_up(model, ["0.weight"])
    assert old.untyped_storage().nbytes() == 0
    assert model[2].weight is model[0].weight and model[0].weight.shape == (3, 3) and model[0].weight.requires_grad
    weight = model[0].weight
    for read in (weight.norm, lambda: torch.ones(3, 3).copy_(weight), lambda: torch.save(weight, io.BytesIO())):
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
