import copy

import pytest
import torch
from helpers import mlp
from torch import nn

from ipu_core.portable import poptorch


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


def test_training_over_several_processes_is_refused(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    with pytest.raises(poptorch.Error, match="one process"):
        poptorch.trainingModel(mlp())
