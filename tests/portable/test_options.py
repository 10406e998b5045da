import copy
import json
import logging
import pickle

import numpy as np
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
    assert options.available_memory_proportion == {0: 0.3}
    assert options.TensorLocations.location_optimizer == {"onChip": 0}
    assert poptorch.TensorLocationSettings().useOnChipStorage().useOnChipStorage(None).toDict() == {}


def test_training_over_processes_that_were_never_started_is_refused():
    made = poptorch.Options()
    made.Distributed.configureProcessId(0, 2)
    with pytest.raises(poptorch.Error, match="started as one process"):
        poptorch.trainingModel(mlp(), made)


def test_defaults():
    options = poptorch.Options()
    assert options.defaultOutputMode() and not options.exists("random_seed")
    with pytest.raises(AssertionError, match="output mode"):
        options.toDict()
    assert options.outputMode(poptorch.OutputMode.All).toDict() == dict(
        execution_mode=0,
        instrumentWithHardwareCycleCounter=False,
        rearrangeAnchorsOnHost=False,
        replication_factor=1,
        input_group_size=1,
        input_cgt=1,
        broadcast_buffers=True,
        device_iterations=1,
        log_dir=".",
        max_repeat_logs=4,
        auto_round_num_ipus=False,
        anchored_tensors={},
        output_mode=2,
        output_return_period=1,
        connection_type=0,
        sync_pattern=0,
        available_memory_proportion={},
        gradient_accumulation=1,
        accumulation_and_replication_reduction_type=1,
        meanAccumulationAndReplicationReductionStrategy=1,
        num_distributed_processes=1,
        distributed_process_id=0,
        ipuof_configs={},
    )


def test_options_are_also_a_dictionary():
    options = poptorch.Options()
    options.set(device_iterations=3, connection_type=1)
    options.createOrSet(ipu_version=21)
    assert (options("device_iterations"), options.ipu_version) == (3, 21)
    assert options.connection_type is poptorch.ConnectionType.OnDemand
    options.deleteIfExists("ipu_version")
    assert not options.exists("ipu_version") and options.Training.update({"a": 1})["gradient_accumulation"] == 1
    assert "device_iterations=3" in repr(options) and "Training=_TrainingOptions(gradient_acc" in repr(options)
    with pytest.raises(AttributeError, match="_private"):
        options._private = 1


def test_setters_leave_the_sdks_popart_keys_in_a_copy_of_its_own():
    original = poptorch.Options()
    options = original.clone().enableStableNorm(True).enableExecutableCaching("cache").enableProfiling("here")
    options.Precision.setPartialsType(torch.half).enableStochasticRounding(True)
    options.Training.setAutomaticLossScaling(True)
    assert options._popart.options == {
        **original._Popart.options,
        "enableStableNorm": True,
        "cachePath": "cache",
        "enableEngineCaching": True,
        "engineOptions": {"debug.allowOutOfMemory": "true", "autoReport.directory": "here", "autoReport.all": "true"},
        "partialsTypeMatMuls": "half",
        "convolutionOptions": {"partialsType": "half"},
        "enableStochasticRounding": True,
        "automaticLossScalingSettings.enabled": True,
    }
    assert len(original._Popart.options) == 2


@pytest.mark.lax
@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda options: options.deviceIterations(np.int64(2)), AssertionError),
        (lambda options: options.TensorLocations.numIOTiles(0), AssertionError),
        (lambda options: options.inputReplicaGrouping(2, poptorch.CommGroupType.Consecutive), ValueError),
        (lambda options: options.Precision.runningStatisticsAlwaysFloat(1), ValueError),
        (lambda _: poptorch.TensorLocationSettings().useOnChipStorage(1), AssertionError),
        (lambda _: poptorch.Phase("a", "b").ipus(0, 1), AssertionError),
        (lambda _: poptorch.Phase("a", poptorch.Stage("b")), AssertionError),
        (lambda _: poptorch.SerialPhasedExecution(), AssertionError),
    ],
)
def test_what_only_the_sdk_refuses_warns_and_is_an_error_in_strict_mode(call, error, caplog, monkeypatch):
    call(poptorch.Options())
    assert "would fail on Graphcore's SDK" in caplog.text
    monkeypatch.setenv("IPU_CORE_STRICT", "1")
    with pytest.raises(error):
        call(poptorch.Options())


def test_bookkeeping_reads_back_is_typed_and_survives_pickling():
    options = poptorch.Options().syncPattern(poptorch.SyncPattern.SinglePipeline).maxRepeatLogs(None).modelName("a")
    options.log_dir = "logs"
    options = pickle.loads(pickle.dumps(options))
    assert (options.sync_pattern, options.max_repeat_logs, options.model_name, options.log_dir) == (
        1,
        2**64 - 1,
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
    with pytest.raises(poptorch.ConfigFileError, match="line 2 of bad"):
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
    assert (options._Popart.options["cachePath"], options.ipu_model) == ("cache", True)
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


def test_popart_keys_that_tune_hardware_are_silent_and_the_others_warn(caplog):
    options = poptorch.Options()
    options._Popart.set("outlineThreshold", 10.0).set("accumulateOuterFragmentSettings.schedule", 3)
    assert caplog.text == ""
    options._Popart.set("enableStochasticRoundin", True)
    assert "Unknown PopART option" in caplog.text and "Did you mean enableStochasticRounding" in caplog.text
    options._Popart.setEngineOptions({"prng.enableStochasticRounding": "true"})
    assert "prng.enableStochasticRounding has no effect" in caplog.text
    options.Precision.setPartialsType(torch.half)
    options.Training.setConvolutionDithering(True)
    assert "back to float partials" in caplog.text and options.Precision.convolution_partials_type == torch.float


@pytest.mark.lax
def test_the_first_releases_names_still_work_with_a_warning(caplog):
    made = poptorch.Options().setAvailableMemoryProportion({"IPU 1": 0.2}).logCycleCount(True).maxRepeatLogs(2.0)
    made.Precision.stochastic_rounding, made.Precision.partials_type, made.Distributed.numProcesses = (
        True,
        torch.half,
        2,
    )
    made.TensorLocations.setWeightLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    assert made.toDict()["stochastic_rounding"] and made.popart["partialsTypeMatMuls"] == "half"
    assert made.log_cycle_count and made.Distributed.numProcesses == 2
    assert made.hardware["available_memory_proportion"] == {"IPU1": 0.2}
    assert made.TensorLocations.hardware == {"weights": {"on_chip": False}}
    assert "would fail on Graphcore's SDK" in caplog.text
