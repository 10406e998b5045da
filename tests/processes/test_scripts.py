"""A program that uses `popdist` and `horovod.torch`, under `ipu-core run`."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import assert_close
from launching import as_open_mpi_would
from safetensors.torch import load_file

SCRIPT = ["-m", "ipu_core", "run", Path(__file__).with_name("script.py")]


def test_a_script_trains_alike_in_one_process_and_in_two(tmp_path):
    for size in (1, 2):
        with as_open_mpi_would(size, *SCRIPT, tmp_path, POPDIST_NUM_TOTAL_REPLICAS=4) as processes:
            outputs = processes.expect(*[0] * size)
    assert [each.count("began with other weights") for each in outputs] == [0, 1]
    alone, first, second = (load_file(tmp_path / name) for name in ("0.of.1", "0.of.2", "1.of.2"))
    assert_close(second, first, tolerance=0)
    assert_close(first, alone)


def test_a_slow_process_is_waited_for_and_a_failing_one_stops_all(tmp_path):
    with as_open_mpi_would(3, *SCRIPT, tmp_path, "fail", IPU_CORE_SILENCE_SECONDS=6) as processes:
        outputs = processes.expect(1, 1, 1)
    assert "Traceback" in outputs[2]
    assert all("Process 2 of 3: KeyError" in each for each in outputs[:2]), outputs


def test_popdist_trains_keras_on_the_mean_over_all_processes():
    if not find_spec("tf_keras"):
        pytest.skip("needs TensorFlow")
    program = ["-m", "ipu_core", "run", Path(__file__).with_name("keras_script.py")]
    with as_open_mpi_would(2, *program, POPDIST_NUM_TOTAL_REPLICAS=4) as processes:
        outputs = processes.expect(0, 0)
    assert ["alike" in each for each in outputs] == [False, True]
