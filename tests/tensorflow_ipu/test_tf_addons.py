"""Graphcore's Keras layers."""

from pathlib import Path

import numpy as np
import pytest
from helpers import python

PROGRAMS = Path(__file__).with_name("programs")


def test_the_addons_layers_train_as_the_stock_ones(tmp_path):
    result = python("-m", "ipu_core", "run", PROGRAMS / "addons.py", cwd=tmp_path)
    assert result.stdout == "alike\n", result.stderr


def test_the_addons_layers_check_their_own_arguments():
    from ipu_core.portable.tensorflow.addons import layers

    assert layers.Embedding(10, 3, serialization_factor=5)(np.arange(2)).shape == (2, 3)
    with pytest.raises(ValueError, match="serialization_factor"):
        layers.Embedding(10, 3, serialization_factor=4)
    with pytest.raises(NotImplementedError, match="partials_dtype"):
        layers.GRU(3, partials_dtype="float16")
    with pytest.raises(AttributeError, match="ipu-core's emulation"):
        layers.SerialDense(3)
