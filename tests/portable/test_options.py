import copy
import json
import logging
import pickle

import pytest
import torch
from helpers import Forward, mlp
from helpers import options as sized
from torch import nn

from ipu_core.portable import popart, poptorch


def test_setters_chain_and_read_back():
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    assert options.Training.gradientAccumulation(4) is options.Training
    options.device_iterations = 5
    assert (options.device_iterations, options.replication_factor, options.Training.gradient_accumulation) == (5, 2, 4)


def test_bad_names_and_values():
    options = poptorch.Options()
    with pytest.raises(AssertionError, match="Did you mean device_iterations"):
        options.device_iteration = 2
    with pytest.raises(AssertionError, match="must be of type int"):
        options.deviceIterations("2")
    with pytest.raises(AssertionError, match="positive period"):
        options.outputMode(poptorch.OutputMode.EveryN)
    with pytest.raises(AssertionError, match="IPU0"):
        options.setAvailableMemoryProportion({"0": 0.3})
    with pytest.raises(ValueError, match="Mean"):
        options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.NoReduction)
    with pytest.raises(ValueError, match="Partials"):
        options.Precision.setPartialsType(torch.float64)


@pytest.mark.parametrize(
    "use",
    [lambda options: poptorch.inferenceModel(nn.ReLU(), options), lambda options: poptorch.DataLoader(options, [1])],
)
def test_use_freezes_options_but_not_their_copies(use):
    options = poptorch.Options()
    use(options)
    with pytest.raises(AttributeError, match="frozen"):
        options.deviceIterations(2)
    with pytest.raises(AttributeError, match="frozen"):
        options.Training.gradientAccumulation(2)
    for duplicate in (options.clone(), copy.deepcopy(options)):
        duplicate.Training.gradientAccumulation(2)
    assert options.Training.gradient_accumulation == 1


def test_random_seed_seeds_the_host_too():
    poptorch.Options().randomSeed(7)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))


def test_hardware_settings_are_recorded():
    options = poptorch.Options().setAvailableMemoryProportion({"IPU0": 0.3})
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    assert options.hardware == {"available_memory_proportion": {"IPU0": 0.3}}
    assert options.TensorLocations.hardware == {"optimizer": {"on_chip": False}}


def test_training_over_processes_that_were_never_started_is_refused():
    made = poptorch.Options()
    made.Distributed.configureProcessId(0, 2)
    with pytest.raises(poptorch.Error, match="started as one process"):
        poptorch.trainingModel(mlp(), made)


def test_defaults():
    options = poptorch.Options()
    expected = dict(
        device_iterations=1,
        replication_factor=1,
        gradient_accumulation=1,
        accumulation_and_replication_reduction_type=poptorch.ReductionType.Mean,
        mean_reduction_strategy=poptorch.MeanReductionStrategy.Post,
        output_mode=poptorch.OutputMode.Default,
        random_seed=None,
        stochastic_rounding=False,
        partials_type=torch.float,
        floating_point_exceptions=False,
        automatic_loss_scaling=False,
        broadcast_buffers=True,
        auto_round_num_ipus=False,
        connection_type=poptorch.ConnectionType.Always,
        processId=0,
        numProcesses=1,
    )
    assert {name: options.toDict()[name] for name in expected} == expected
    assert options.defaultOutputMode() and isinstance(options.execution_strategy, poptorch.PipelinedExecution)


def test_bookkeeping_reads_back_is_typed_and_survives_pickling():
    options = poptorch.Options().syncPattern(poptorch.SyncPattern.SinglePipeline).maxRepeatLogs(None).modelName("a")
    options.log_dir = "logs"
    options = pickle.loads(pickle.dumps(options))
    assert (options.sync_pattern, options.max_repeat_logs, options.model_name, options.log_dir) == (
        1,
        None,
        "a",
        "logs",
    )
    with pytest.raises(AssertionError, match="must be of type str"):
        options.modelName(3)
    with pytest.raises(AssertionError, match="from 32 to 192"):
        options.TensorLocations.numIOTiles(33)


def test_deprecated_options_only_warn(caplog):
    options = poptorch.Options()
    options.Precision.halfFloatCasting(poptorch.HalfFloatCastingBehavior.HalfUpcastToFloat)
    options.Precision.runningStatisticsAlwaysFloat(True)
    options.Jit.traceModel(False)
    assert caplog.text.count("deprecated") == 3
    with pytest.raises(ValueError, match="traceModel"):
        options.Jit.traceModel(True)


def test_popart_keys_are_recorded_and_some_are_other_names_for_options():
    options = poptorch.Options()
    schedule = int(popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized)
    options._Popart.set("schedule", schedule).setPatterns({"TiedGather": True}).setEngineOptions({"a": "b"})
    options._Popart.set("enableStochasticRounding", True).set("syntheticDataMode", int(popart.SyntheticDataMode.Zeros))
    assert {"schedule": 3, "engineOptions": {"a": "b"}}.items() <= options.clone()._Popart.options.items()
    assert options.Precision.stochastic_rounding
    assert poptorch.inferenceModel(nn.Identity(), options)(torch.ones(2)).tolist() == [0, 0]
    with pytest.raises(AttributeError, match="frozen"):
        options._Popart.set("schedule", 0)


def test_popart_sets_the_partials_of_matmuls_and_convolutions_apart():
    x, w = torch.randn(8, 256, 1).half(), torch.randn(8, 256, 1).half()
    model = Forward(lambda _, x, w: (x[..., 0] @ w[..., 0].T, nn.functional.conv1d(x, w)))
    matmuls, convolutions, both = (poptorch.Options() for _ in range(3))
    matmuls._Popart.set("partialsTypeMatMuls", "half")
    convolutions._Popart.set("convolutionOptions", {"partialsType": "half"})
    both.Precision.setPartialsType(torch.half)
    full, half = (poptorch.inferenceModel(model, each)(x, w) for each in (None, both))
    assert not any(map(torch.equal, full, half))
    for options, expected in ((matmuls, (half[0], full[1])), (convolutions, (full[0], half[1]))):
        assert all(map(torch.equal, poptorch.inferenceModel(model, options)(x, w), expected))


def test_files_accumulate_and_bad_syntax_is_located(tmp_path):
    (tmp_path / "a").write_text("# a comment\n\nTraining.gradientAccumulation(8)\n  deviceIterations(2)\n")
    (tmp_path / "b").write_text("outputMode(poptorch.OutputMode.Sum)\ndeviceIterations(3)")
    (tmp_path / "bad").write_text("deviceIterations(9)\nreplicationFactor(2")
    options = poptorch.Options().loadFromFile(tmp_path / "a").loadFromFile(str(tmp_path / "b"))
    with pytest.raises(poptorch.ConfigFileError, match="bad, line 2"):
        options.loadFromFile(tmp_path / "bad")
    assert (options.Training.gradient_accumulation, options.device_iterations, options.output_mode) == (8, 3, 3)


def test_the_environment_sets_every_new_object(monkeypatch):
    calls = {"Training.gradientAccumulation": 4, "outputMode": ["OutputMode.EveryN", 2], "modelName": "a.b"}
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", json.dumps({**calls, "Precision.setPartialsType": "torch.half"}))
    monkeypatch.setenv("POPTORCH_CACHE_DIR", "cache")
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    options = poptorch.Options().from_json('{"deviceIterations": 6}')
    assert (options.Training.gradient_accumulation, options.output_mode, options.output_return_period) == (4, 1, 2)
    assert (options.device_iterations, options.model_name, options.Precision.partials_type) == (6, "a.b", torch.half)
    assert (options.cache_path, options.ipu_model) == ("cache", True)
    for text in ("{", "[1]", '{"__init__": []}'):
        monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", text)
        with pytest.raises(poptorch.ConfigFileError, match="POPTORCH_DEFAULT_OPTIONS"):
            poptorch.Options()


def test_log_levels():
    try:
        poptorch.setLogLevel("ERR")
        assert poptorch.logger.isEnabledFor(logging.ERROR) and not poptorch.logger.isEnabledFor(logging.WARNING)
        with pytest.raises(ValueError, match="LOUD"):
            poptorch.setLogLevel("LOUD")
    finally:
        poptorch.setLogLevel("WARN")


def test_synthetic_data_is_normal_noise():
    model = poptorch.inferenceModel(Forward(lambda _, x, y: (x, y)), sized(2).enableSyntheticData("yes"))
    x, y = model(torch.full((4000,), 9.0), torch.full((2,), 9))
    assert abs(x.mean()) < 0.1 and abs(x.std() - 1) < 0.1 and y.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("kind", "expected"), [("Consecutive", [0, 0, 1, 1, 2, 2, 3, 3]), ("Orthogonal", [0, 1, 0, 1, 2, 3, 2, 3])]
)
def test_a_group_of_replicas_shares_each_micro_batch(kind, expected):
    options = sized(iterations=2, replicas=4).inputReplicaGrouping(2, poptorch.CommGroupType[kind])
    (x,) = poptorch.DataLoader(options, torch.arange(5.0))
    assert poptorch.inferenceModel(Forward(lambda _, x: x.add_(10) - 10), options)(x).tolist() == expected
    assert x.tolist() == [10, 11, 12, 13]
    with pytest.raises(ValueError, match="must divide"):
        poptorch.DataLoader(sized(replicas=3).inputReplicaGrouping(2, poptorch.CommGroupType[kind]), x)


def test_settings_that_would_change_an_ipus_results_say_that_they_do_not_here(caplog):
    poptorch.Options()._Popart.set("accumulationFactor", 4).set("lstmOptions", {"partialsType": "half"})
    poptorch.MultiConv().partialsTypes(torch.half)
    assert caplog.text.count("has no effect here") == 3
