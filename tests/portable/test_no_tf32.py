"""Float32 products on a GPU keep their precision, even if the program has asked torch for TF32."""

import copy

import pytest
import torch
from torch import nn

from ipu_core.portable import device, poptorch
from ipu_core.portable.poptorch._host_settings import without_host_settings

MATMUL = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def tf32_allowed():
    before, MATMUL.allow_tf32 = MATMUL.allow_tf32, True
    yield
    MATMUL.allow_tf32 = before


def test_an_executor_turns_it_off_for_matmuls_and_on_again():
    """Only the setting: this needs no GPU, and shows nothing of one."""

    def uses_tf32():
        return MATMUL.fp32_precision == "tf32" if hasattr(torch.backends.cudnn, "conv") else MATMUL.allow_tf32

    with without_host_settings(torch.device("cuda")):
        assert not uses_tf32()
    assert uses_tf32()


@pytest.mark.cuda
def test_products_on_a_gpu_have_float32s_error():
    device.set_device("cuda")
    for layer, shape in ((nn.Linear(256, 256), (256, 256)), (nn.Conv2d(64, 64, 3), (8, 64, 16, 16))):
        x = torch.randn(shape)
        exact = copy.deepcopy(layer).double()(x.double())
        assert (poptorch.inferenceModel(layer)(x) - exact).abs().max() < 1e-4  # TF32's would be several times that.
