"""What else an executor offers: anchors, named buffers, timing, copies and custom containers."""

import copy
import dataclasses
import pickle
import time

import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, batch, mlp, options
from torch import nn

from ipu_core.portable import poptorch


def test_anchors_give_weights_and_each_micro_batchs_scaled_gradient():
    model, (x, y) = mlp(), batch(8)
    reference = copy.deepcopy(model)
    made = options(accumulation=4, mode=poptorch.OutputMode.Default)
    assert made.anchorTensor("all", "Gradient___net.0.bias", poptorch.OutputMode.All) is None
    for short, long in dict(last="Gradient___net.0.bias", old="net.0.weight", new="UpdatedVar___net.0.weight").items():
        made.anchorTensor(short, long)
    executor = poptorch.trainingModel(model, made, poptorch.optim.SGD(model.parameters(), lr=0.1, loss_scaling=2.0))
    executor.compile(x, y)
    assert {f"Gradient___{name}" for name, _ in model.named_parameters()} < set(executor.getTensorNames())
    with pytest.raises(poptorch.Error, match="has not run"):
        executor.getAnchoredTensor("all")
    executor(x, y)

    bias = reference.net[0].bias
    gradients = [2 * torch.autograd.grad(reference(*each)[0], bias)[0] for each in zip(x.chunk(4), y.chunk(4))]
    expected = dict(all=torch.cat(gradients), last=gradients[-1], old=reference.net[0].weight, new=model.net[0].weight)
    assert_close({name: executor.getAnchoredTensor(name) for name in expected}, expected)
    with pytest.raises(poptorch.Error, match="No tensor is anchored"):
        executor.getAnchoredTensor("other")


def test_an_unknown_anchor_is_refused():
    made = options()
    made.anchorTensor("bias", "Gradient___net.0.bais")
    with pytest.raises(poptorch.Error, match=r"Did you mean Gradient___net\.0\.bias"):
        poptorch.trainingModel(mlp(), made)(*batch(2))


def test_only_named_buffers_are_sent():
    model = Forward(lambda self, x: x + self.a + self.b)
    model.register_buffer("a", torch.zeros(1))
    model.register_buffer("b", torch.zeros(1))
    named, plain = (poptorch.inferenceModel(model, each) for each in (options().updatableNamedBuffers(["a"]), None))
    for executor in (named, plain):
        executor.compile(torch.zeros(1))
    model.a, model.b = torch.ones(1), torch.ones(1) * 10
    named.copyNamedBuffersToDevice()
    assert named(torch.zeros(1)) == 1
    with pytest.raises(poptorch.Error, match="updatableNamedBuffers"):
        plain.copyNamedBuffersToDevice()
    with pytest.raises(poptorch.Error, match="no buffer named 'c'"):
        poptorch.inferenceModel(model, options().updatableNamedBuffers(["c"]))(torch.zeros(1))


def test_latency_is_the_time_of_each_device_iteration(monkeypatch):
    now = [0.0]

    def wait(seconds):
        now[0] += seconds.sum().item()
        return seconds

    model = Forward(lambda _, x: poptorch.CPU(wait, "wait")(x))
    executor = poptorch.inferenceModel(model, options(iterations=2, replicas=2))
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    executor(torch.tensor([1.0, 2, 3, 4]))
    assert executor.getLatency() == (3, 7, 5)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("kind", [torch.optim.Adam, poptorch.optim.Adam])
def test_a_copied_executor_goes_on_alike_and_on_its_own(duplicate, kind):
    model, data = mlp(), batch(4)
    model.net.insert(1, nn.Dropout())
    executor = poptorch.trainingModel(model, options(accumulation=2), kind(model.parameters(), lr=0.1))
    executor(*data)
    twin, stopped = duplicate(executor), duplicate(model)
    assert not twin.isCompiled()
    expected = executor(*data)
    assert_same_weights(twin.model, stopped, tolerance=0)
    assert_close(twin(*data), expected, tolerance=0)
    assert_same_weights(twin.model, model, tolerance=0)


def test_libraries_can_build_an_executor_directly():
    class Executor(poptorch.PoplarExecutor):
        pass

    model, data = mlp(), batch(4)
    before = model(*data)[0]
    executor = Executor(copy.copy(model), options(), True, None, model, poptorch.__version__)
    executor(*data)
    assert executor.model is model and executor.net is model.net
    assert poptorch.inferenceModel(executor)(*data)[0] == model(*data)[0] < before


def test_a_registered_parser_adds_a_container():
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield from (struct.left, struct.right)

        def reconstruct(self, structure, tensor_iterator):
            return Pair(next(tensor_iterator), next(tensor_iterator))

    poptorch.registerCustomArgParser(Pair, Parser())
    executor = poptorch.inferenceModel(Forward(lambda _, pair: [Pair(pair.right, -pair.left)]), options(2))
    for x in (torch.randn(4), torch.randn(4)):
        (result,) = executor(Pair(x, 2 * x))
        assert_close((result.left, result.right), (2 * x, -x))
    with pytest.raises(poptorch.Error, match=r"inputs\[0\]\[1\] was a tensor of shape"):
        executor(Pair(x, x[:2]))


def test_an_input_that_requires_grad_is_detached_with_a_warning(caplog):
    assert not poptorch.inferenceModel(nn.ReLU())(torch.ones(1, requires_grad=True)).requires_grad
    assert "requires grad" in caplog.text


def test_errors_carry_their_parts_and_the_users_line():
    def forward(_, x):
        return x[:0]

    with pytest.raises(poptorch.poptorch_core.Error) as caught:
        poptorch.inferenceModel(Forward(forward))(torch.ones(1))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.location == f"{__file__}:{forward.__code__.co_firstlineno + 1}"
    assert error.location in str(error) == error.message and error.type
    assert issubclass(poptorch.RecoverableError, poptorch.Error) and issubclass(
        poptorch.UnrecoverableError, poptorch.Error
    )
