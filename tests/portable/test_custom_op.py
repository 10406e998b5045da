"""`poptorch.custom_op` inside executors."""

import copy
import re
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import Forward, WithLoss, assert_close, assert_same_weights, batch, infer, options, plain_call, python
from torch import nn
from torch.nn import functional as F

from ipu_core import backend
from ipu_core.config import InputError
from ipu_core.models import LeakyCNN
from ipu_core.models.leaky_cnn import LeakyRelu
from ipu_core.paths import shipped_folder
from ipu_core.portable import host_ops, poptorch


def leaky_relu(x, **attributes):
    return poptorch.custom_op([x], "LeakyRelu", "custom.ops", 1, [x], attributes=attributes)[0]


@pytest.fixture(autouse=True)
def loaded():
    backend.load_custom_ops()


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_values_and_gradient(dtype):
    model = Forward(
        lambda self, _: (y := leaky_relu(self.x, alpha=0.25), poptorch.identity_loss(y, "sum")),
        x=nn.Parameter(torch.tensor([-2, 0, 3], dtype=dtype)),
    )
    values, _ = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(torch.ones(1))
    assert (values.tolist(), values.dtype) == ([-0.5, 0, 3], dtype)
    assert model.x.tolist() == [-2.25, -1, 2]  # Its slope at 0 is 1.
    assert infer(leaky_relu, torch.tensor([-100], dtype=dtype)).item() == pytest.approx(-1)


def test_leaky_cnn_trains_like_torchs_leaky_relu(monkeypatch):
    model = WithLoss(LeakyCNN(1, 14, 3))
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, options(accumulation=2))
    executor.compile(*batch(8, (1, 14, 14)))
    assert executor._compiled.program._trace.calls
    monkeypatch.setattr(LeakyRelu, "forward", lambda self, x: F.leaky_relu(x, self.alpha))
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.01)
    for _ in range(3):
        x, y = batch(8, (1, 14, 14))
        assert_close(executor(x, y)[0], plain_call(reference, optimizer, x, y, micro_batches=2))
    assert_same_weights(model, reference)


def test_an_unknown_op_says_how_to_supply_one():
    with pytest.raises(poptorch.Error, match=r"LeakyRelu \(version 2\).*load_library.*register"):
        infer(lambda x: poptorch.custom_op([x], "LeakyRelu", "custom.ops", 2, [x]), torch.ones(1))


def test_a_python_op_is_checked_against_its_examples():
    host_ops.register("Halves", "test.ops", 1, lambda x, count: x.chunk(count))
    parts = infer(lambda x: poptorch.custom_op([x], "Halves", "test.ops", 1, x.chunk(2), {"count": 2}), torch.arange(4))
    assert [part.tolist() for part in parts] == [[0, 1], [2, 3]]
    with pytest.raises(poptorch.Error, match="example_outputs has"):
        infer(lambda x: poptorch.custom_op([x], "Halves", "test.ops", 1, [x], {"count": 2}), torch.arange(4))


@pytest.mark.parametrize("attributes", [{"alpha": None}, {"alpha": [1, 2.0]}, {"größe": 1}, {"a": "ü"}, {"a": [[1]]}])
def test_bad_attributes(attributes):
    with pytest.raises(ValueError, match="attribute"):
        leaky_relu(torch.ones(1), **attributes)


def test_outside_an_executor_it_gives_zeros_and_says_so(caplog):
    assert leaky_relu(torch.ones(2)).tolist() == [0, 0]
    assert "returns zeros" in caplog.text


def test_without_a_compiler_the_model_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler"):
        LeakyCNN(1, 28, 10)


def test_the_examples_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/custom-ops.md").read_text()
    (tmp_path / "scale.cpp").write_text(re.search(r"```cpp\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "ops").symlink_to(shipped_folder("ops"))
    subprocess.run(re.search(r"^c\+\+ .*", page, re.MULTILINE)[0].split(), cwd=tmp_path, check=True)
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    result = python("-c", script, cwd=tmp_path)
    assert result.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", script) != [], result.stderr
