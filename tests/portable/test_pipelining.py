"""Placement changes no result, but brings rules."""

import copy
import pickle

import pytest
import torch
from helpers import Forward, WithLoss, batch, options
from torch import nn

from ipu_core.portable import poptorch

INCREMENT = poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)


def chain(*ipus):
    """Linear layers in blocks "0", "1", ..."""
    return WithLoss(nn.Sequential(*(poptorch.BeginBlock(nn.Linear(5, 5), ipu_id=ipu) for ipu in ipus)))


def run(model, strategy=None, training=True, **sizes):
    call_options = options(**sizes)
    if strategy:
        call_options.setExecutionStrategy(strategy)
    return call(model, call_options, training)


def call(model, call_options, training=True):
    rows = call_options.device_iterations * call_options.Training.gradient_accumulation
    x, y = batch(rows * call_options.replication_factor)
    expected = model(x, y)[1].detach()
    wrap = poptorch.trainingModel if training else poptorch.inferenceModel
    torch.testing.assert_close(wrap(model, call_options)(x, y)[1], expected)


@pytest.mark.parametrize(
    ("ipus", "strategy", "stages"),
    [
        ((0, 1), None, 2),
        ((1,), None, 2),
        ((0, 0, 1, 1), INCREMENT, 2),
        ((0, 1, 0), INCREMENT, 3),
        ((0, 1, 2, 3), None, 4),
        ((None, None, None), poptorch.PipelinedExecution("0", ["1", "2"]), 2),
        ((0, 0), poptorch.PipelinedExecution("0", poptorch.Stage("1").ipu(1)), 2),
    ],
)
def test_minimum_depth(ipus, strategy, stages):
    run(chain(*ipus), strategy, accumulation=2 * stages - 1)
    with pytest.raises(poptorch.Error, match=f"gradientAccumulation of at least .* = {2 * stages - 1}"):
        run(chain(*ipus), strategy, accumulation=2 * stages - 2, iterations=8)
    run(chain(*ipus), strategy, training=False, iterations=stages)
    with pytest.raises(poptorch.Error, match=f"deviceIterations of at least {stages}"):
        run(chain(*ipus), strategy, training=False, iterations=stages - 1)


def test_sharded_and_phased_execution_have_no_minimum():
    run(chain(0, 1, 0), poptorch.ShardedExecution())
    run(chain(0, 1), poptorch.SerialPhasedExecution("0", "1"))
    parallel = poptorch.ParallelPhasedExecution([poptorch.Stage("0"), poptorch.Stage("1")], poptorch.Phase("2"))
    parallel.phase(0).ipus(0, 2)
    parallel.phase(1).ipus(3)
    run(chain(None, None, None), parallel)
    parallel.phase(1).ipus(2)
    with pytest.raises(poptorch.Error, match="both must be even or both odd"):
        run(chain(None, None, None), parallel)


def test_stages_must_ascend():
    with pytest.raises(poptorch.Error, match="must ascend"):
        run(chain(0, 1, 0), accumulation=9)


def test_blocks_must_be_placeable():
    with pytest.raises(AssertionError, match="needs an ipu_id"):
        run(chain(None))
    with pytest.raises(AssertionError, match="'1' is not in the execution strategy"):
        run(chain(0, 1), poptorch.PipelinedExecution("0"), accumulation=3)
    with pytest.raises(AssertionError, match="listed twice"):
        poptorch.PipelinedExecution("a", ["b", "a"])


def test_ipu_counts():
    with pytest.raises(poptorch.Error, match="= 6 IPUs, which is not a power of two"):
        run(chain(0, 1, 2), accumulation=5, replicas=2)
    call(chain(0, 1, 2), options(1, 5, 2).autoRoundNumIPUs())
    call(chain(0, 1, 2), options(1, 5, 2).useIpuModel(True))
    with pytest.raises(poptorch.Error, match="at most 64"):
        run(chain(0, 1), accumulation=3, replicas=64)


def test_layers_that_share_a_weight_share_an_ipu():
    def tied(*ipus):
        model = chain(*ipus)
        model.net[2].weight = model.net[0].weight
        return model

    run(tied(0, 1, 0), INCREMENT, accumulation=5)
    with pytest.raises(poptorch.Error, match=r"net.0.weight is used on IPUs \[0, 1\]"):
        run(tied(0, 1, 1), accumulation=3)


def test_a_scoped_block_ends_with_its_scope():
    @poptorch.BlockFunction(ipu_id=1)
    def double(x):
        return 2 * x

    def inside(_, x):
        with poptorch.Block(ipu_id=0):
            x = x + 1
        return double(x)

    assert poptorch.inferenceModel(Forward(inside), options(2))(torch.ones(2)).tolist() == [4, 4]
    with pytest.raises(poptorch.Error, match="No active Block"):
        poptorch.inferenceModel(Forward(lambda self, x: inside(self, x) + 1), options(2))(torch.ones(2))


def test_a_mark_is_in_place_and_survives_copies():
    layer = nn.Linear(5, 5)
    assert poptorch.BeginBlock(layer, ipu_id=1) is layer
    assert (type(layer), list(layer.state_dict())) == (nn.Linear, ["weight", "bias"])
    with pytest.raises(poptorch.Error, match="already been assigned to a block"):
        poptorch.BeginBlock(layer, ipu_id=1)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with pytest.raises(poptorch.Error, match="2 stages"):
            run(WithLoss(duplicate))
    model = WithLoss(layer)
    poptorch.removeBlocks(model)
    run(model)


def test_recomputation_checkpoints_are_identities():
    x, y = torch.ones(1), torch.zeros(1)
    assert poptorch.recomputationCheckpoint(x) is x
    assert poptorch.recomputationCheckpoint(x, y) == (x, y)
    assert poptorch.recomputationCheckpoint([x, y]) == [x, y]
    with pytest.raises(ValueError, match="only tensors"):
        poptorch.recomputationCheckpoint(3)


def test_marks_are_shown():
    model = nn.Sequential(nn.ReLU(), nn.Sequential(poptorch.BeginBlock(nn.Tanh(), "last", ipu_id=1)))
    expected = repr(model).replace("Tanh()", "BeginBlock(user_id=last, ipu_id=1) Tanh()")
    assert poptorch.module_repr(model) == repr(poptorch.inferenceModel(model)) == expected


def test_phases_take_their_settings():
    strategy = poptorch.SerialPhasedExecution(poptorch.Phase("a", "b"), poptorch.Phase(poptorch.Stage("c")))
    strategy.phase(0).ipus(1)
    strategy.setTensorsLiveness(poptorch.Liveness.OffChipAfterFwd).useSeparateBackwardPhase()
    assert [strategy.stage(name)._ipu for name in "abc"] == [1, 1, None]
    settings = {"execution_mode": 2, "tensors_liveness": 1, "separate_backward_phase": True}
    assert strategy.backendOptions() == {**settings, "serial_phases_execution": True}
    parallel = poptorch.ParallelPhasedExecution("a").sendTensorsOffChipAfterFwd().useSeparateBackwardPhase()
    assert parallel.backendOptions() == {**settings, "serial_phases_execution": False}
    assert [stage.blocks for stage in strategy.phase(0).stages] == [("a", "b")]
