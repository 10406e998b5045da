"""PopTorch's small operations: control flow, slices, printing, host calls and hints."""

import numpy as np
import pytest
import torch
from helpers import Forward, assert_close, infer
from torch import nn

from ipu_core.portable import poptorch

Mode = poptorch.MatMulSerializationMode


def train(function, weight):
    """The gradient of the sum of `function(weight)`."""
    model = Forward(lambda self, x: poptorch.identity_loss(function(self.w * x), "sum"), w=nn.Parameter(weight.clone()))
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))(torch.ones(1))
    return weight - model.w.detach()


def test_cond_runs_only_the_chosen_branch_here_and_on_the_host():
    table = torch.tensor([10.0, 20.0])

    def choose(index, x):
        # The first branch would fail on the index for which the second is chosen.
        return poptorch.cond(index < 2, lambda i: (table.to(i.device)[i], x + 1), [index], lambda: [-x, x], [])

    index, x = torch.tensor([1, 7]), torch.tensor([3.0, 4.0])
    assert [each.tolist() for each in infer(choose, index, x, iterations=2)] == [[20, -4], [4, 4]]
    assert [each.tolist() for each in choose(index[1:], x[1:])] == [[-4], [4]]


def test_cond_nests_in_a_loop():
    def collatz(n):
        return poptorch.cond(n % 2 == 0, lambda n: n // 2, [n], lambda n: 3 * n + 1, [n])

    assert infer(lambda n: poptorch.for_loop(3, collatz, [n]), torch.tensor([7]))[0].tolist() == [34]


def test_what_cond_refuses():
    with pytest.raises(poptorch.Error, match="alike"):
        infer(lambda x: poptorch.cond(x[0] > 0, torch.neg, [x], torch.sum, [x]), torch.ones(2))
    with pytest.raises(poptorch.Error, match="one element"):
        infer(lambda x: poptorch.cond(x > 0, torch.neg, [x], torch.neg, [x]), torch.ones(2))
    with pytest.raises(poptorch.Error, match="only in an inference model"):
        train(lambda x: poptorch.cond(x > 0, torch.neg, [x], torch.neg, [x])[0], torch.ones(1))


def test_dynamic_slices_follow_their_start():
    x, starts = torch.arange(12.0).view(2, 6), torch.tensor([1, 3])

    def both(x, start):
        return poptorch.dynamic_slice(x, 1, start, 3, 2), poptorch.dynamic_update(x, -x[:, :2], -1, start, 2)

    sliced, updated = infer(both, x, starts, iterations=2)
    assert sliced.tolist() == [[1, 3], [9, 11]]
    assert updated.tolist() == [[0, 0, -1, 3, 4, 5], [6, 7, 8, -6, -7, 11]]
    assert x.flatten().tolist() == list(range(12))
    assert train(lambda w: poptorch.dynamic_slice(w, 0, starts[:1], 2, 1), torch.ones(4)).tolist() == [0, 1, 1, 0]
    with pytest.raises(poptorch.Error, match="src of shape"):
        poptorch.dynamic_update(x, x, 1, starts[:1], 2)
    with pytest.raises(poptorch.Error, match="7 positions"):
        poptorch.dynamic_slice(x, 1, starts[:1], 7, 1)


@pytest.mark.parametrize("mode", Mode)
def test_a_serialized_matmul_is_the_product(mode):
    left, right = torch.randn(2, 4, 6), torch.randn(6, 8)
    assert_close(infer(lambda a, b: poptorch.serializedMatMul(a, b, mode, 2), left, right), left @ right)
    if mode is not Mode.Disabled:
        with pytest.raises(poptorch.Error, match="5 equal pieces"):
            infer(lambda a, b: poptorch.serializedMatMul(a, b, mode, 5), left, right)


def test_pieces_of_a_half_sum_are_rounded_unless_precision_is_kept():
    def product(keep):
        left, right = torch.tensor([[2048.0, 1, 1]]).half(), torch.ones(3, 1).half()
        return infer(lambda a, b: poptorch.serializedMatMul(a, b, Mode.ReducingDim, 3, keep), left, right).item()

    assert (product(keep=False), product(keep=True)) == (2048, 2050)


def test_printing_happens_on_every_run_unless_the_result_is_unused(capsys):
    def show(x):
        poptorch.ipu_print_tensor(x, "unused")
        return poptorch.ipu_print_tensor(x, "x", digits=1, float_format="fixed")

    assert infer(show, torch.tensor([1.0, 2, 3, 4]), iterations=2).tolist() == [1, 2, 3, 4]
    assert capsys.readouterr().err == "x: (1.0, 2.0)\nx: (3.0, 4.0)\n"
    assert train(lambda w: 3 * show(w), torch.ones(1)) == 3
    assert capsys.readouterr().err == "x: (1.0)\nx_gradient: (3.0)\n"


def test_a_cpu_op_sees_real_values_and_the_hosts_weights():
    layer = nn.Linear(3, 2)
    on_host = poptorch.CPU(lambda x, k: (torch.from_numpy(np.sort(x.numpy())) * k, layer(x)), "sort")
    x = torch.randn(4, 3)
    model = Forward(lambda _, x: on_host(x + 1, k=2), layer=layer)
    result = poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(x)
    assert_close(result, ((x + 1).sort().values * 2, layer(x + 1)))
    with pytest.raises(poptorch.Error, match="only in an inference model"):
        train(poptorch.CPU(torch.neg, "neg"), torch.ones(1))


def test_hints_change_nothing():
    def hinted(x):
        x = poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop)
        together = poptorch.MultiConv().availableMemoryProportions([0.5]).planType(poptorch.MultiConvPlanType.Serial)
        with poptorch.NameScope("scope"), poptorch.Attribute(group={"key": "value"}), together:
            x = poptorch.set_available_memory(poptorch.nop(x) * 2, 0.3)
        return poptorch.set_overlap_for_output(x, poptorch.OverlapMode.NoOverlap)

    assert infer(hinted, torch.ones(1)) == hinted(torch.ones(1)) == train(hinted, torch.ones(1)) == 2


def test_multi_conv_does_not_nest():
    def nested(x):
        with poptorch.MultiConv(), poptorch.MultiConv():
            return x

    with pytest.raises(poptorch.Error, match="Nested"):
        infer(nested, torch.ones(1))


def test_allclose_compares_structures():
    one = torch.ones(2)
    assert poptorch.testing.allclose((one, [one]), (one, [one + 1e-7]))
    assert not any(poptorch.testing.allclose((one, [one]), other) for other in ((one, one), (one, [2 * one]), (one,)))
