import pytest
import torch
from helpers import assert_close
from torch import nn

from ipu_core.image_sizes import sides
from ipu_core.models import CNN, LeakyCNN, ResNet, ViT
from ipu_core.models.resnet import SameConv2d
from ipu_core.models.vit import EncoderLayer


@pytest.mark.parametrize(("layers", "count"), [(8, 85514), (14, 182730), (20, 279946), (32, 474378)])
def test_resnet_has_the_parameter_counts_of_graphcores_tutorial(layers, count):
    assert sum(parameter.numel() for parameter in ResNet(3, 32, 10, layers).parameters()) == count


@pytest.mark.parametrize("network", [CNN, LeakyCNN, ResNet, ViT])
@pytest.mark.parametrize(("channels", "size", "classes"), [(1, 17, 2), (3, 30, 7), (4, 45, 100), (2, (17, 42), 3)])
def test_models_adapt_to_the_data(network, channels, size, classes):
    assert network(channels, size, classes)(torch.rand(2, channels, *sides(size))).shape == (2, classes)


@pytest.mark.parametrize(("size", "expected"), [(4, [1 + 2 + 3, 3 + 4]), (5, [1 + 2, 2 + 3 + 4, 4 + 5])])
def test_same_padding_puts_the_odd_pixel_last(size, expected):
    convolution = SameConv2d(1, 1, 3, 2, size)
    nn.init.ones_(convolution.weight), nn.init.zeros_(convolution.bias)
    image = torch.zeros(1, 1, size, size)
    image[0, 0, 0] = torch.arange(1, size + 1)
    assert convolution(image)[0, 0, 0].tolist() == expected


def test_same_padding_is_worked_out_for_each_axis():
    convolution = SameConv2d(1, 1, 3, 2, (4, 5))
    nn.init.ones_(convolution.weight), nn.init.zeros_(convolution.bias)
    assert convolution(torch.ones(1, 1, 4, 5))[0, 0].tolist() == [[6, 9, 6], [4, 6, 4]]


def test_an_encoder_layer_equals_torchs():
    ours = EncoderLayer(16, 4, 32, dropout=0.0)
    theirs = nn.TransformerEncoderLayer(16, 4, 32, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    projections = [ours.attention.query, ours.attention.key, ours.attention.value]
    theirs.self_attn.in_proj_weight.data = torch.cat([each.weight for each in projections])
    theirs.self_attn.in_proj_bias.data = torch.cat([each.bias for each in projections])
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = ours.attention.output, ours.mlp[0], ours.mlp[2]
    tokens = torch.randn(2, 5, 16)
    assert_close(ours(tokens), theirs(tokens))


@pytest.mark.parametrize("size", [30, (12, 31), (31, 12)])
def test_vit_sees_the_last_pixel_of_an_awkward_size(size):
    image = torch.rand(1, 1, *sides(size), requires_grad=True)
    ViT(1, size, 3)(image).sum().backward()
    assert image.grad[0, 0, -1, -1] != 0
