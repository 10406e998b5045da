"""`trainer=tensorflow`, through the command and against the PopTorch trainer."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, python
from tf_helpers import tf

from ipu_core import backend, models
from ipu_core.models import keras as twins

SMALL = [*TINY_DATA, "data.train_samples=400", "ipu.micro_batch=4", "epochs=2", "max_steps=20"]


def both(folder, *overrides):
    runs = [Run(folder / name, *SMALL, *overrides, f"trainer={name}") for name in ("tensorflow", "poptorch")]
    assert [run.code for run in runs] == [0, 0]
    return runs


@pytest.mark.parametrize(
    "overrides",
    [
        "model=cnn optimizer=sgd optimizer.lr=0.003 optimizer.weight_decay=0.1 optimizer.max_grad_norm=2",
        "model=cnn ipu=pipeline2 ipu.gradient_accumulation=6 ipu.replicas=2 optimizer=plain_sgd ipu.reduction=sum",
        "model=resnet data.image_size=[9,10] ipu.gradient_accumulation=3 ipu.replicas=2 ipu.device_iterations=2 "
        "optimizer=sgd optimizer.lr=0.003 precision.loss_scale=8 schedule.warmup_steps=3",
        f"{' '.join(TINY_VIT)} ipu=pipeline2 ipu.replicas=2 optimizer=adamw optimizer.eps=1e-4 mixup_alpha=0.5 "
        "model.head=tanh model.patch_size=6",
        f"{' '.join(TINY_VIT)} model.layers=1 optimizer=lamb optimizer.eps=1e-4 optimizer.decay_1d=false",
        f"{' '.join(TINY_VIT)} model.freeze=true optimizer=adam optimizer.weight_decay=0.1 optimizer.max_grad_norm=0.5 "
        "data.flip=true data.mean=[0.4,0.5,0.6]",
    ],
    ids=lambda overrides: overrides[:40],
)
def test_float32_runs_agree_with_pytorch(overrides, tmp_path):
    ours, theirs = both(tmp_path, *overrides.split())
    assert len(ours.metrics) >= 16
    assert [sorted(line) for line in ours.metrics] == [sorted(line) for line in theirs.metrics]
    assert set(theirs.summary) - set(ours.summary) == {"fused_micro_batches", "matmul"}
    for name in ("lr", "train_loss", "val_loss"):
        assert ours.column(name) == pytest.approx(theirs.column(name), abs=1e-3)
    assert_close(ours.weights, theirs.weights, 2e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        "precision=mixed precision.loss_scale=auto precision.accumulators=float16 ipu.gradient_accumulation=2",
        "precision=fp16_sr precision.partials=half precision.momentum=float16 ipu.replicas=2 ipu.device_iterations=2",
    ],
)
def test_float16_runs_stay_close_to_pytorch(overrides, tmp_path):
    model = ["model=resnet", "data.image_size=8", "optimizer=sgd", "optimizer.lr=0.003", "max_steps=10"]
    ours, theirs = both(tmp_path, *model, *overrides.split())
    assert [sorted(line) for line in ours.metrics] == [sorted(line) for line in theirs.metrics]
    assert ours.column("train_loss") == pytest.approx(theirs.column("train_loss"), abs=0.02)
    assert ours.column("train_loss") != theirs.column("train_loss")
    assert ours.column("loss_scale")[:6] == theirs.column("loss_scale")[:6]
    assert max(ours.column("loss_scale")) < 2**17
    assert_close(ours.weights, theirs.weights, 0.02)


def test_saturation_is_reported_or_trapped(tmp_path, capsys):
    overrides = [*SMALL, "trainer=tensorflow", "optimizer=plain_sgd", "precision=fp16", "precision.loss_scale=1e7"]
    assert Run(tmp_path / "quiet", *overrides).column("gradients_saturated")[0] > 0
    assert "saturated at step 1" in capsys.readouterr().err
    trapped = Run(tmp_path / "trapped", *overrides, "precision.exceptions=true")
    assert (trapped.code, trapped.summary["status"]) == (1, "diverged")
    assert "an overflow" in trapped.summary["error"]


def test_the_command_is_quiet_and_repeats_its_bits(tmp_path):
    overrides = [*SMALL, *TINY_VIT, "model.layers=1", "model.dropout=0.1", "trainer=tensorflow", "precision=fp16_sr"]
    overrides.append("optimizer=plain_sgd")  # The quickest to compile.
    here = Run(tmp_path / "here", *overrides)
    there = python("-m", "ipu_core", "train", *overrides, "hydra.run.dir=there", cwd=tmp_path)
    assert (there.returncode, there.stderr) == (0, "")
    assert there.stdout.startswith("Device")
    assert (tmp_path / "there/model.safetensors").read_bytes() == (here.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("depth", "count"), [(8, 85_514), (14, 182_730), (20, 279_946), (32, 474_378)])
def test_the_resnet_has_the_published_parameter_counts(depth, count):
    assert sum(np.prod(each.shape) for each in twins.ResNet(3, 32, 10, depth).trainable_weights) == count


def test_a_twin_is_an_ordinary_keras_model():
    plain, twin = models.ResNet(1, 8, 3).eval(), twins.ResNet(1, 8, 3)
    images, labels = np.random.RandomState(0).rand(8, 8, 8, 1).astype("f"), np.arange(8) % 3
    twin.compile("sgd", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    twin.fit(images, labels, batch_size=4, verbose=0)
    plain.load_state_dict({name: torch.tensor(value) for name, value in twin.torch_weights().items()})
    assert plain.layers[0].norm.num_batches_tracked == 2
    assert_close(torch.tensor(twin(images).numpy()), plain(torch.tensor(images).permute(0, 3, 1, 2)))


def test_a_gpu_is_asked_for_float32_and_repeatable_kernels(monkeypatch):
    """Only the settings: this needs no GPU, and shows nothing of one."""
    experimental = tf.config.experimental
    experimental.enable_tensor_float_32_execution(True)
    backend.tensorflow_ipu().config.IPUConfig().configure_ipu_system()
    assert not experimental.tensor_float_32_execution_enabled()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    with mock.patch.object(experimental, "enable_op_determinism") as enable, mock.patch.object(
        tf.random, "set_seed"
    ) as seed:
        backend.tensorflow.emulate_on("cuda", tf.config.threading.get_intra_op_parallelism_threads())
    assert enable.called and seed.called
