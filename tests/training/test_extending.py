"""A task, a data source and a callback are each one module and one config file, in a folder of the user's."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, Run, assert_close, resume, signal_at
from hydra.utils import get_object

from ipu_core.data.order import training_rows
from ipu_core.formats import FORMATS
from ipu_core.training.loop import Loop

FILES = {
    "toy_data.py": """
import numpy as np
from ipu_core.interfaces import Data

class Line(Data):
    source, classes = "a line", ()

    def __init__(self, slope):
        self.train, self.val, self.slope = np.linspace(-1, 1, 64), np.linspace(0, 1, 9), slope

    def batches(self, split, rows, size, draw):
        for part in rows.reshape(-1, size):
            x = getattr(self, split)[part, None].astype(np.float32)
            yield {"x": x, "y": self.slope * x}

    def model_arguments(self, configured):
        return {"in_features": 1, "out_features": 1}
""",
    "toy_task.py": """
from ipu_core.tasks.base import Task, training_on_loss

class Power(Task):
    def __init__(self, model, data, settings, power):
        super().__init__(model, data, settings)
        self.power = power

    def forward(self, batch, training):
        losses = (self.model(batch["x"]) - batch["y"])[:, 0] ** self.power
        return training_on_loss({"loss": losses.mean()}) if training else {"loss": losses}

    def training_inputs(self, batch):
        return batch, True

    def evaluation_inputs(self, batch):
        return batch, False
""",
    "toy_callback.py": """
from ipu_core.interfaces import Callback

EVENTS = []

class Notes(Callback):
    def __init__(self, save_at=None, stop_at=None, stop_after_scores=None):
        self.save_at, self.stop_at, self.stop_after_scores = save_at, stop_at, stop_after_scores
        self.state = {"calls": 0, "never": float("inf")}

    def on_start(self, loop):
        EVENTS[:] = [("start", loop.step, dict(self.state))]

    def on_call_end(self, loop, lines):
        self.state["calls"] += 1
        EVENTS.append(("call", lines[-1]["step"]))
        if loop.step == self.save_at:
            loop.request_save()
        if loop.step == self.stop_at:
            loop.request_stop()

    def on_evaluation_start(self, loop):
        EVENTS.append(("evaluating", loop.step))

    def on_evaluation_end(self, loop, scores):
        EVENTS.append(("scores", scores["val_loss"]))
        if loop.step == self.stop_after_scores:
            loop.request_stop()

    def on_end(self, loop, summary):
        EVENTS.append(("end", summary["status"]))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

class Misspelt(Callback):
    def on_call_ended(self, loop, lines):
        pass

class FailingAtTheEnd(Callback):
    def on_end(self, loop, summary):
        raise OSError("The mail server is down.")

class Unsaveable(Callback):
    def state_dict(self):
        return {"seen": {1}}
""",
    "conf/data/line.yaml": "_target_: toy_data.Line\nslope: 3",
    "conf/task/power.yaml": "_target_: toy_task.Power\npower: 4",
    "conf/callbacks/notes.yaml": "notes:\n  _target_: toy_callback.Notes",
}
TOYS = ["data=line", "task=power", "callbacks=notes", "model._target_=torch.nn.Linear", "device=cpu", "epochs=2"]
TOYS += ["ipu.micro_batch=8", "ipu.gradient_accumulation=2", "optimizer=plain_sgd", "schedule=constant"]
IMAGES = [*TINY_DATA, "data.train_samples=128", "epochs=3", "callbacks=notes"]  # Four steps an epoch.
TRAINERS = ["poptorch", "lightning", *(["tensorflow"] if find_spec("tensorflow") else [])]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    yield
    for name in ("toy_data", "toy_task", "toy_callback"):
        sys.modules.pop(name, None)


def events():
    return sys.modules["toy_callback"].EVENTS


@pytest.mark.parametrize("setting", ["trainer=poptorch", "trainer=lightning", "ipu.async_loading=true"])
def test_the_three_toys_train_as_plain_pytorch_does(setting, tmp_path):
    run = Run(tmp_path / "run", *TOYS, "optimizer.lr=0.01", setting)

    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.01), torch.linspace(-1, 1, 64)[:, None]
    for rows in np.concatenate([training_rows(64, 0, epoch) for epoch in range(2)]).reshape(-1, 16):
        optimizer.zero_grad()
        ((model(x[rows]) - 3 * x[rows]) ** 4).mean().backward()
        optimizer.step()
    val = torch.linspace(0, 1, 9)[:, None]
    assert_close(run.weights, dict(model.state_dict()))
    assert run.summary["val_loss"] == pytest.approx(((model(val) - 3 * val) ** 4).mean().item(), rel=1e-5)

    first, second = run.column("val_loss")
    assert events()[1:] == [
        *[*(("call", step) for step in range(1, 5)), ("evaluating", 4), ("scores", first)],
        *[*(("call", step) for step in range(5, 9)), ("evaluating", 8), ("scores", second)],
        ("end", "finished"),
    ]


@pytest.mark.parametrize(("request_", "last"), [("stop_at=6", 6), ("stop_after_scores=4", 4)])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_requested_stop_ends_the_run_as_max_steps_would(trainer, request_, last, tmp_path):
    run = Run(tmp_path / "run", *IMAGES, f"trainer={trainer}", f"+callbacks.notes.{request_}")
    limited = Run(tmp_path / "limited", *IMAGES, f"trainer={trainer}", f"max_steps={last}")
    assert (run.code, run.summary["status"], run.summary["stopped_early"]) == (0, "finished", True)
    assert "stopped_early" not in limited.summary
    assert_close(run.weights, limited.weights, 0)
    for name in ("step", "train_loss", "val_loss"):
        assert run.column(name) == limited.column(name)
    assert run.summary["last_checkpoint"] == f"step_{last:08d}"


@pytest.mark.parametrize(("step", "saved"), [(2, [2, 4, 6]), (4, [4, 6])])
def test_a_requested_save_loses_no_scores_and_a_resume_restores_the_state(step, saved, tmp_path):
    run = Run(tmp_path / "run", *IMAGES, f"+callbacks.notes.save_at={step}", "max_steps=6")
    assert sorted(each.name for each in (run.folder / "checkpoints").iterdir()) == [f"step_{n:08d}" for n in saved]
    assert [line["step"] for line in run.metrics if "val_loss" in line] == [4, 6]
    assert resume(run.folder, "max_steps=7").code == 2  # A callback is code, which needs trust.
    assert resume(run.folder, "max_steps=7", "--trust-code").code == 0
    assert events()[0] == ("start", 6, {"calls": 6, "never": float("inf")})


def test_a_requested_stop_outlasts_a_signal(tmp_path):
    with signal_at(Loop, "data_arrived", 3):
        run = Run(tmp_path / "run", *IMAGES, "+callbacks.notes.stop_at=3")
    assert run.summary["status"] == "interrupted"
    assert resume(run.folder, "--trust-code").code == 0
    assert (run.summary["steps"], run.summary["stopped_early"], len(run.column("val_loss"))) == (3, True, 1)


def test_an_error_at_the_end_fails_the_run_and_keeps_its_weights(tmp_path):
    run = Run(tmp_path / "run", *IMAGES, "max_steps=1", "callbacks.notes._target_=toy_callback.FailingAtTheEnd")
    assert (run.code, run.summary["status"], run.summary["error"]) == (1, "failed", "The mail server is down.")
    assert run.weights


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("callbacks.notes._target_=toy_callback.Misspelt", "Did you mean on_call_end?"),
        ("callbacks.notes._target_=toy_callback.Unsaveable", "must hold only what JSON can"),
        ("callbacks.notes._target_=torch.nn.ReLU", "must give a subclass of ipu_core.Callback"),
        ("+callbacks._target_=toy_callback.Notes", "callbacks.NAME._target_=CLASS"),
    ],
)
def test_a_callback_that_would_not_work_is_refused(override, cause, tmp_path, capsys):
    assert Run(tmp_path / "run", *IMAGES, override).code == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in FORMATS if hasattr(torch, name)])
def test_a_format_has_torchs_width_and_range(name):
    known = torch.finfo(getattr(torch, name))
    assert (FORMATS[name].bits, FORMATS[name].largest) == (known.bits, known.max)


RELEASED = """
cli.launcher.SweepLauncher cli.train.CheckBeforeWriting data.cifar10 data.fashion_mini data.fashion_mnist data.folder
data.synthetic models.CNN models.LeakyCNN models.ResNet models.ViT optimizers.adam optimizers.adamw optimizers.lamb
optimizers.own optimizers.sgd trainers.Classifier trainers.LightningTrainer trainers.PopTorchTrainer
processes.is_first portable.device.set_device portable.lightning.IPUStrategy portable.stand_ins.install
portable.host_ops.register
"""


def test_every_released_path_imports():
    for path in [*RELEASED.split(), *(["trainers.TensorFlowTrainer"] if "tensorflow" in TRAINERS else [])]:
        assert callable(get_object(f"ipu_core.{path}")), path
