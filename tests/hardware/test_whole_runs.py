"""`train` and `resume` with `device=`."""

import pytest
from helpers import Run, assert_close, resume
from sides import on

pytestmark = on("ipu", "cuda")

DATA = ["data=synthetic", "data.train_samples=64", "data.val_samples=9", "data.image_size=20"]
TINY = [*DATA, "ipu.micro_batch=4", "ipu.gradient_accumulation=2", "epochs=1", "optimizer=sgd", "optimizer.lr=0.01"]


@pytest.mark.parametrize("settings", ["trainer=poptorch model=resnet", "trainer=lightning model=cnn"])
def test_a_run_has_the_cpus_losses_and_weights(device, settings, tmp_path):
    arguments = [*TINY, *settings.split(), "max_steps=3"]
    found, emulated = (Run(tmp_path / str(n), *arguments, f"device={name}") for n, name in enumerate([device, "cpu"]))
    assert (found.code, found.summary["device"], found.summary["steps"]) == (0, device, 3)
    for name in ("train_loss", "val_loss"):
        assert found.column(name) == pytest.approx(emulated.column(name), abs=1e-4)
    # Whether an IPU counts batch norm's batches is unconfirmed.
    weights = [{k: v for k, v in run.weights.items() if v.is_floating_point()} for run in (found, emulated)]
    assert_close(*weights, tolerance=1e-4)


def test_a_resumed_run_ends_as_the_unbroken_one(device, tmp_path):
    """Bit for bit under emulation. An IPU is tried in float32, as we cannot check how it restores its rounding."""
    precision, tolerance = ("fp32", 1e-5) if device == "ipu" else ("fp16_sr", 0)
    arguments = [*TINY, f"precision={precision}", "optimizer.momentum=0.9", f"device={device}"]
    unbroken, broken = (Run(tmp_path / str(steps), *arguments, f"max_steps={steps}") for steps in (4, 2))
    assert (unbroken.code, resume(broken.folder, "max_steps=4").code) == (0, 0)
    assert [each["step"] for each in broken.summary["resumes"]] == [2]
    assert_close(broken.weights, unbroken.weights, tolerance)
