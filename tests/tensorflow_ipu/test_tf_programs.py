"""Existing programs under `ipu-core run`. A process has one Keras and one version's behaviour, so each gets its own."""

import re
from pathlib import Path

import pytest
from helpers import python
from tf_helpers import ipu, tf

from ipu_core.portable.tensorflow._version1 import is_for_version_1

PROGRAMS = Path(__file__).parent / "programs"


def run(*arguments, cwd):
    result = python("-m", "ipu_core", "run", *arguments, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_keras_2(tmp_path):
    assert " passed" in run(
        "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", PROGRAMS / "keras_2.py", cwd=tmp_path
    )


def test_version_1_programs_train(tmp_path):
    losses = re.findall(r"loss from (\S+) to (\S+)", run(PROGRAMS / "version_1.py", cwd=tmp_path))
    assert [float(last) < float(first) / 2 for first, last in losses] == [True, True]


def test_the_plain_resnet_learns_with_half_weights(tmp_path):
    path = Path(__file__).parents[2] / "experiments/plain_scripts/resnet_rounding.py"
    assert not re.search(r"(import|from) ipu_core", path.read_text())
    output = run(path, "--samples=960", "--size=8", "--epochs=2", cwd=tmp_path)
    assert "85514 parameters, float16" in output
    assert float(re.findall(r"Validation accuracy: ([\d.]+)", output)[-1]) > 0.7


def test_graphcores_tensorflow_wins(tmp_path):
    for package in ("tensorflow", "tensorflow/python", "tensorflow/python/ipu", "keras"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("REAL = True")
    program = "from tensorflow.python import ipu; import keras; print(ipu.REAL, keras.REAL, hasattr(keras, 'ipu'))"
    assert run("-c", program, cwd=tmp_path) == "True True False\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("with tf.Session() as session: pass", True),
        ("tf.train.MonitoredTrainingSession()", True),
        ("tf.compat.v1.Session()", False),
        ("requests.Session()  # tf.Session()", False),
        ("tf.Session(); ipu.ipu_strategy.IPUStrategy()", False),
    ],
)
def test_which_programs_are_for_version_1(source, expected):
    assert is_for_version_1([source]) is expected


def test_keras_3_is_refused_and_not_left_stock():
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = tf.keras.Sequential([tf.keras.layers.ReLU()])
    with pytest.raises(RuntimeError, match="pip install 'tf-keras"):
        model.predict(tf.ones((2, 2)), verbose=0)
