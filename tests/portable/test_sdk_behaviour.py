"""What programs observe of the SDK beyond its documented names: private paths, warnings and corner cases."""

import copy
import datetime
import logging
import pickle

import pytest
import torch
from helpers import Forward, assert_close, assert_same_weights, batch, mlp, options, plain_call
from torch import nn
from torch.nn import functional as F

from ipu_core.portable import poptorch, strict
from ipu_core.portable.poptorch import optim
from ipu_core.portable.poptorch._impl import isWrapped, rewrapModelIfNecessary, unwrapModelIfNecessary


@pytest.fixture(autouse=True)
def warnings_afresh():
    strict.request(False)


def test_name_scopes_from_forward_hooks_change_nothing():
    model, (x, y) = mlp(), batch(4)
    reference = copy.deepcopy(model)
    for name, layer in model.named_modules():
        layer.register_forward_pre_hook(lambda *_, name=name: torch.ops.poptorch.push_name_scope(name))
        layer.register_forward_hook(lambda *_: torch.ops.poptorch.pop_name_scope())
    assert_close(model(x, y), reference(x, y))
    poptorch.trainingModel(model)(x, y)
    plain_call(reference, torch.optim.SGD(reference.parameters(), lr=0.01), x, y)
    assert_same_weights(model, reference)


def test_internal_cast_rounds_and_passes_the_gradient():
    cast = torch.ops.poptorch.internal_cast

    def forward(self, x):
        half = cast(self.weight * x, "FLOAT16")
        return half, torch.ops.poptorch.identity_loss(cast(half, "FLOAT"), 0)

    model, x = Forward(forward, weight=nn.Parameter(torch.ones(2))), torch.tensor([1.0001, 2.0])
    assert_close(model(x)[0], x)  # The host stays in float32.
    half, loss = poptorch.trainingModel(model)(x)
    assert_close((half, loss, model.weight.data), (x.half(), torch.tensor(3.0), 1 - 0.01 * x))
    with pytest.raises(poptorch.Error, match="INT8"):
        cast(x, "INT8")


def test_what_libraries_read_of_an_executor():
    class Model(nn.Module):
        def forward(self, x, unused=None, y=None):
            return x + y

    executor = poptorch.inferenceModel(Model(), options(iterations=2))
    assert isinstance(executor, poptorch._poplar_executor.PoplarExecutor)
    assert not executor._executable and not executor._executable_inputs
    executor(y=torch.ones(6, 1), x=torch.ones(6, 3))
    x, unused, y = executor._executable_inputs.args
    assert executor._executable and (x.shape, unused, y.shape) == ((6, 3), None, (6, 1))
    assert executor.compilationTime() > datetime.timedelta(0)
    executor.destroy()
    assert not executor._executable
    with pytest.raises(poptorch.Error, match="has been destroyed"):
        executor.compilationTime()
    made = poptorch.Options()
    made._popart.set("enableExplicitIR", True)
    assert made._Popart.options["enableExplicitIR"] and poptorch.ipuHardwareVersion() == 2
    assert poptorch.createPoptorchError("text").message == "text"


def test_a_model_is_unwrapped_for_a_while_and_trains_on():
    model, (x, y) = mlp(), batch(4)
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, optimizer=optim.Adam(model.parameters()))
    optimizer = torch.optim.Adam(reference.parameters())
    for _ in range(2):
        executor(x, y)
        plain_call(reference, optimizer, x, y)
        unwrapModelIfNecessary(model)
        assert not isWrapped(model) and {type(each) for each in model.parameters()} == {nn.Parameter}
        assert_same_weights(model, reference)
        rewrapModelIfNecessary(model)
        assert isWrapped(model)


def test_a_missing_name_says_that_it_is_ours_that_lacks_it():
    for owner in (poptorch, poptorch.ops, poptorch._impl, poptorch.inferenceModel(nn.ReLU())):
        with pytest.raises(AttributeError, match=r"_debugGetPopartIR.*emulation|emulation.*_debugGetPopartIR"):
            owner._debugGetPopartIR()
    with pytest.raises(poptorch.Error, match=r"begin_ipu_block.*poptorch\.Block"):
        torch.ops.poptorch.begin_ipu_block(0, 0, 0)


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_can_group_channels_by_stride(affine):
    def strided(x, weight=1, bias=0):
        result = torch.empty_like(x)
        for group in range(2):
            result[:, group::2] = F.group_norm(x[:, group::2], 1)
        return (result.movedim(1, -1) * weight + bias).movedim(-1, 1)

    model = Forward(
        lambda self, x, y: F.mse_loss(self.norm(self.convolution(x)), y),
        convolution=nn.Conv2d(2, 6, 1),
        norm=nn.GroupNorm(2, 6, affine=affine),
    )
    for each in model.norm.parameters():
        nn.init.normal_(each)
    reference, x, y = copy.deepcopy(model), torch.randn(3, 2, 4, 4), torch.randn(3, 6, 4, 4)
    made = poptorch.Options()
    made._Popart.set("groupNormStridedChannelGrouping", True)
    loss = poptorch.trainingModel(model, made, optim.SGD(model.parameters(), lr=1.0))(x, y)
    expected = F.mse_loss(strided(reference.convolution(x), *reference.norm.parameters()), y)
    assert (expected - reference(x, y)).abs() > 1e-3
    expected.backward()
    torch.optim.SGD(reference.parameters(), lr=1.0).step()
    assert_close(loss, expected.detach())
    assert_same_weights(model, reference)


def test_each_executor_settles_the_output_mode_of_its_own_options():
    shared, model = poptorch.Options(), mlp()
    half = optim.SGD(model.parameters(), lr=0.1, accum_type=torch.half)
    training, inference = poptorch.trainingModel(model, shared, half), poptorch.inferenceModel(model, shared)
    assert shared.defaultOutputMode()
    assert [each.options.output_mode.name for each in (training, inference)] == ["Final", "All"]
    strategies = [
        each.options.Training.meanAccumulationAndReplicationReductionStrategy for each in (training, inference)
    ]
    assert [each.name for each in strategies] == ["Running", "Post"]


def test_a_half_accumulator_cannot_come_after_compiling():
    model = mlp()
    executor = poptorch.trainingModel(model)
    executor.compile(*batch(2))
    with pytest.raises(ValueError, match="already compiled"):
        executor.setOptimizer(optim.SGD(model.parameters(), lr=0.1, accum_type=torch.half))


def test_the_final_loss_scale_can_be_anchored():
    model, made = mlp().half(), poptorch.Options()
    made.Training.setAutomaticLossScaling(True)
    made.anchorTensor("scale", "finalLossScale", poptorch.OutputMode.Final)
    optimizer = optim.SGD(model.parameters(), lr=0.0, loss_scaling=4.0)
    executor, (x, y) = poptorch.trainingModel(model, made, optimizer), batch(4)
    executor.compile(x.half(), y)
    for expected in (1, 2, 4):
        assert optimizer.state_dict()["ipu_state"]["lossScaleUpdateFactor"] == expected
        optimizer.load_state_dict(optimizer.state_dict())
        executor(x.half(), y)
        assert_close(executor.getAnchoredTensor("scale"), torch.tensor(4.0 * expected))


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_inference_leaves_batch_norms_running_statistics_alone(dtype, caplog):
    model = Forward(lambda self, x: (self.norm(x), self.norm.running_mean), norm=nn.BatchNorm1d(3).to(dtype))
    model.norm.running_mean += 2
    x = torch.randn(8, 3).to(dtype)
    executor = poptorch.inferenceModel(model)
    for _ in range(2):
        result, mean = executor(x)
        assert_close(result.float(), F.batch_norm(x.float(), None, None, training=True), 2e-3)
        assert_close(mean, torch.full((3,), 2, dtype=dtype))
    assert "batch norm in training mode" in caplog.text


def test_a_training_model_with_nothing_to_train_runs_and_says_so(caplog):
    model = Forward(lambda self, x: F.mse_loss(self.norm(x), 2 * x), norm=nn.BatchNorm1d(3).eval())
    model.requires_grad_(False)
    reference, x = copy.deepcopy(model), torch.randn(8, 3)
    executor = poptorch.trainingModel(model, optimizer=optim.Adam(model.parameters(), max_grad_norm=1.0))
    assert_close(executor(x), reference(x))
    assert_same_weights(model, reference, 0)
    assert "trains nothing" in caplog.text


def test_a_model_with_no_inputs_or_outputs_changes_its_buffer():
    class Doubling(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", torch.ones(1))

        def forward(self):
            self.value += self.value

    executor = poptorch.inferenceModel(Doubling())
    assert [executor(), executor()] == [None, None]
    executor.copyWeightsToHost()
    assert executor.value == 4


def test_a_mismatch_is_named_by_its_kind():
    executor, x = poptorch.inferenceModel(Forward(lambda _, pair, *__: pair[0])), torch.ones(2)
    executor((x, x), {"a": x}, 1)
    for kind, arguments in {
        "Shape": ((x, x[:1]), {"a": x}, 1),
        "Data type": ((x, x.half()), {"a": x}, 1),
        "Length": ((x,), {"a": x}, 1),
        "Keys": ((x, x), {"b": x}, 1),
        "Value": ((x, x), {"a": x}, 2),
        "Type": ([x, x], {"a": x}, 1),
    }.items():
        with pytest.raises(poptorch.Error, match=f"{kind} mismatch for inputs"):
            executor(*arguments)
    with pytest.raises(poptorch.Error, match="missing a required argument: 'input'"):
        poptorch.inferenceModel(nn.ReLU())()


def slope():
    """Its weight falls by the rate in each step."""
    return Forward(lambda self, x: poptorch.identity_loss(self.weight * x, "sum"), weight=nn.Parameter(torch.zeros(1)))


def test_settings_are_those_of_the_last_hand_over_or_of_a_loaded_state(caplog):
    model, one = slope(), torch.ones(1)
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = 10.0
    executor(one)
    assert model.weight == -1 and "until setOptimizer() is called" in caplog.text
    optimizer.load_state_dict(optimizer.state_dict())
    executor(one)
    assert model.weight == -11


def test_a_replaced_optimizer_keeps_the_state_that_it_had():
    model = slope()
    first, second = (optim.SGD(model.parameters(), lr=1.0, momentum=0.5) for _ in range(2))
    executor = poptorch.trainingModel(model, optimizer=first)
    assert not first.has_state()
    executor(torch.ones(1))
    executor.setOptimizer(second)
    executor(torch.ones(1))
    assert [each.get_state_dict()["ipu_state"]["Accl___weight"].item() for each in (first, second)] == [1, 1.5]
    second.set_state_dict(first.state_dict())
    executor(torch.zeros(1))
    assert model.weight == -1 - 1.5 - 0.5


@pytest.mark.parametrize("relaxed", [False, True])
def test_an_attribute_that_appears_later_is_reported_once(relaxed, caplog):
    model = slope()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    assert "velocity_scaling" not in optimizer.defaults
    executor = poptorch.trainingModel(model, poptorch.Options().relaxOptimizerAttributesChecks(relaxed), optimizer)
    optimizer.los_scaling = optimizer.defaults["rate"] = optimizer.param_groups[0]["learning_rate"] = 2
    for _ in range(2):
        executor.setOptimizer(optimizer)
    kinds = [
        "optimizer attribute ['los_scaling']",
        "default group variable ['rate']",
        "group 0 attribute ['learning_rate']",
    ]
    assert [caplog.text.count(f"Ignoring unexpected {kind}") for kind in kinds] == [not relaxed] * 3


def test_the_debug_log_shows_what_the_device_was_given(caplog):
    model = slope()
    optimizer = optim.Adam(model.parameters(), lr=0.5, accum_type=torch.half)
    executor = poptorch.trainingModel(model, optimizer=optimizer)
    with caplog.at_level(logging.DEBUG, poptorch.logger.name):
        executor.compile(torch.ones(1))
        optimizer.param_groups[0]["lr"] = 0.25
        executor.setOptimizer(optimizer)
    group, graph, changed, _ = caplog.messages
    assert all(each in group for each in ("group 0 optimizer with Adam", "learningRate=0.5,", "beta1=0.9 (const)"))
    assert all(each in graph for each in ("graph optimizer", "defaultLearningRate=0.5,", "accumType=float16"))
    assert "learningRate=0.25," in changed


def test_marks_are_the_sdks_hooks_and_are_printed(capsys):
    def marks(module):
        return [
            each._ipu_id for each in module._forward_pre_hooks.values() if isinstance(each, poptorch.ops._BlockHook)
        ]

    model = nn.Sequential(poptorch.BeginBlock(nn.ReLU(), ipu_id=1), poptorch.BeginBlock(torch.tanh, "last", 2))
    assert isinstance(model[1], poptorch.LegacyBeginBlockFn)
    assert [marks(each) for each in pickle.loads(pickle.dumps(model))] == [[1], [2]]
    poptorch.print(model)
    assert "(0): BeginBlock(user_id=None, ipu_id=1) ReLU()" in capsys.readouterr().out
    poptorch.removeBlocks(model)
    assert [marks(each) for each in model] == [[], []]


def test_a_parser_covers_subclasses_until_it_is_removed():
    class Box:
        def __init__(self, tensor):
            self.tensor = tensor

    class Crate(Box):
        pass

    class Parser(poptorch.ICustomArgParser):
        def yieldTensors(self, struct):
            yield struct.tensor

        def reconstruct(self, original_structure, tensor_iterator):
            return type(original_structure)(next(tensor_iterator))

    model = Forward(lambda _, box: box.tensor * 2)
    poptorch.registerCustomArgParser(Box, Parser())
    assert poptorch.inferenceModel(model)(Crate(torch.ones(1))) == 2
    poptorch.registerCustomArgParser(Box, None)
    with pytest.raises(poptorch.Error, match="registerCustomArgParser"):
        poptorch.inferenceModel(model)(Crate(torch.ones(1)))


def test_tracepoints_run_their_code():
    channel, values = poptorch.profiling.Channel("mine"), []
    with channel.tracepoint("step"):
        channel.instrument(values, "append").append(1)
    assert values == [1]


def test_a_plain_attribute_changes_once_as_the_model_compiles(caplog):
    def doubling(self):
        self.value += self.value

    def counting(self, x):
        self.value.add_(1)
        return x * self.value.to(x.device)

    def too_late(self, x):
        result = x * self.value.to(x.device)
        self.value.add_(1)
        return result

    executor = poptorch.inferenceModel(Forward(doubling, value=torch.ones(1)))
    assert [executor(), executor(), executor.value] == [None, None, 2]
    assert "use register_buffer()" in caplog.text
    executor = poptorch.inferenceModel(Forward(counting, value=torch.ones(1)))
    assert [executor(torch.ones(1)) for _ in range(2)] == [2, 2]
    with pytest.raises(poptorch.Error, match="register_buffer"):
        poptorch.inferenceModel(Forward(too_late, value=torch.ones(1)))(torch.ones(1))
