"""`ipu_core.train`, `ipu_core.load` and the run object, against the commands and plain PyTorch."""

import json
import logging
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import hydra
import numpy as np
import pytest
import torch
from helpers import Run, python
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import ipu_core
from ipu_core import InputError, RunError
from ipu_core.cli import main
from ipu_core.processes.signals import Interrupted

TINY = ["data=synthetic", "data.train_samples=128", "data.val_samples=16", "data.image_size=20", "device=cpu"]
SHORT = ["epochs=2", "schedule=constant", "ipu.micro_batch=8", "ipu.gradient_accumulation=1", "ipu.device_iterations=1"]
INPUTS = torch.linspace(-1, 1, 96).reshape(32, 3).sin()
PAIR = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True)), TensorDataset(INPUTS[:5], INPUTS[:5].sum(1, keepdim=True))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def regression(model, batch):
    return {"loss": (model(batch[0]) - batch[1]).square().mean(dim=1)}


class Regression:
    def __call__(self, model, batch):
        return regression(model, batch)


def linear(channels, image_size, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * image_size**2, classes))


def fit(*overrides, **objects):
    objects = {"model": nn.Linear(3, 1), "data": PAIR, "task": regression, **objects}
    return ipu_core.train("device=cpu", *SHORT, *overrides, **objects)


def weights(run):
    return (run.folder / "model.safetensors").read_bytes()


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_gives_what_the_commands_give(tmp_path, capsys):
    overrides = [*TINY, "max_steps=2", "precision=fp16_sr"]
    run, command = ipu_core.train(*overrides), Run(tmp_path / "command", *overrides)
    assert run.folder.parent == tmp_path / "runs"
    assert weights(run) == weights(command)
    assert (run.folder / "config.yaml").read_text() == (command.folder / "config.yaml").read_text()
    assert run.summary["val_loss"] == command.summary["val_loss"]
    assert [line["train_loss"] for line in run.metrics] == command.column("train_loss")

    loaded = ipu_core.load("command")
    scores = loaded.evaluate("precision=fp32")
    assert printed(capsys, "evaluate", loaded.folder, "precision=fp32").items() >= scores.items()
    pixels = np.random.RandomState(0).randint(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    assert loaded.predict("a.png") == printed(capsys, "predict", loaded.folder, "a.png")
    with pytest.raises(InputError, match=r"gone\.png does not exist"):
        loaded.predict([tmp_path / "a.png", "gone.png"])
    model = loaded.model()
    assert not model.training
    assert all(
        torch.equal(model.state_dict()[name], saved.to(model.state_dict()[name].dtype))
        for name, saved in command.weights.items()
    )


@pytest.mark.parametrize("override", ["ipu.replcas=2", "model=vitt", "seed=-1", "seed=0,1", "epochs", "sweep.jobs=2"])
def test_bad_settings_raise_the_commands_message(override, tmp_path, capsys):
    assert Run(tmp_path / "run", override).code == 2
    with pytest.raises(InputError) as raised:
        ipu_core.train(override)
    assert capsys.readouterr().err == f"Error: {raised.value}\n"
    assert not list(tmp_path.iterdir())


def holding_itself():
    model = nn.Sequential(nn.Linear(3, 1))
    model.extra = lambda x: model[0](x)
    return model


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ([["epochs=1"]], {}, "a string of its own"),
        (["hydra.job.chdir=true"], {}, "only hydra.run.dir"),
        (["experiment=elsewhere"], {}, "sets hydra.job.chdir"),
        (["model=vit"], {}, "would be ignored"),
        ([], {"model": "vit"}, 'the override "model=vit"'),
        ([], {"model": 3}, "takes an nn.Module"),
        ([], {"model": holding_itself()}, "cannot be copied"),
        ([], {"data": PAIR[0]}, "two Datasets"),
    ],
)
def test_what_python_cannot_honour_is_refused(overrides, objects, message, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/elsewhere.yaml").write_text("# @package _global_\nhydra: {job: {chdir: true}}")
    with pytest.raises(InputError, match=message):
        fit(*overrides, **objects)
    assert not (tmp_path / "runs").exists()


def test_objects_train_as_their_targets_do_and_reopen_only_when_given_again(tmp_path, capsys):
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    before = model.weight.clone()
    run = fit(model=model, task=Regression())
    assert torch.equal(model.weight, before)
    assert weights(run) == weights(fit(model=lambda: nn.Linear(3, 1), data=lambda: PAIR))

    trained = ipu_core.load(run.folder, model=nn.Linear(3, 1)).model()
    expected = regression(trained, PAIR[1].tensors)["loss"].mean().item()
    assert run.summary["val_loss"] == pytest.approx(expected)
    with pytest.raises(InputError, match=r"Give it again in Python: ipu_core.load\(RUN, task="):
        ipu_core.load(run.folder, model=model, data=PAIR).evaluate()
    assert main(["resume", str(run.folder), "epochs=3"]) == 2
    assert "Give it again in Python" in capsys.readouterr().err

    again = ipu_core.load(run.folder, model=nn.Linear(3, 1), data=PAIR, task=regression)
    assert again.evaluate()["val_loss"] == run.summary["val_loss"]
    assert weights(again.resume("epochs=3")) == weights(fit("epochs=3", model=model))
    assert run.summary["steps"] == len(run.metrics) == 12


def test_a_loaded_run_runs_no_code_without_trust(tmp_path, monkeypatch):
    (tmp_path / "api_net.py").write_text(f"from {__name__} import linear\n")
    run = ipu_core.train(*TINY, "max_steps=1", "model._target_=api_net.linear")
    monkeypatch.delitem(sys.modules, "api_net")
    with pytest.raises(InputError, match="takes no model="):
        ipu_core.load(run.folder, model=linear)
    assert ipu_core.load(run.folder, trust_code=True).model()[1].in_features % 400 == 0
    del sys.modules["api_net"]

    hidden = "ipu_core.objects.model\n  inner: {_target_: api_net.linear}"
    for target in ("api_net.linear", hidden):
        config = run.folder / "config.yaml"
        config.write_text(config.read_text().replace("api_net.linear", target))
        loaded = ipu_core.load(run.folder)
        assert loaded.summary["status"] == "finished"
        for method, *arguments in [(loaded.evaluate,), (loaded.model,), (loaded.predict, "."), (loaded.resume,)]:
            with pytest.raises(InputError, match="trust_code=True"):
                method(*arguments)
    assert "api_net" not in sys.modules


def test_a_run_that_ends_badly_raises():
    with pytest.raises(RunError, match=r"above require\.max_val_loss") as missed:
        fit("require.max_val_loss=0")
    assert (missed.value.exit_code, missed.value.run.summary["status"]) == (3, "finished")
    with pytest.raises(RunError, match="ended as failed") as failed:
        fit(data=(Faulty(lambda: 1 / 0), PAIR[1]))
    assert isinstance(failed.value.__cause__, ZeroDivisionError)
    with pytest.raises(InputError, match="already holds a run"):
        fit(f"hydra.run.dir={missed.value.run.folder}")


class Faulty(TensorDataset):
    """Calls `fault` once, in the second epoch."""

    def __init__(self, fault):
        super().__init__(*PAIR[0].tensors)
        self.fault, self.reads = fault, 0

    def __getitem__(self, index):
        self.reads += 1
        if self.reads == 45 + 2 * len(self):  # The fingerprint reads each sample twice.
            self.fault()
        return super().__getitem__(index)


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Interrupted)])
def test_a_signal_saves_the_run_and_then_raises(number, error, capsys):
    model = nn.Linear(3, 1)
    with pytest.raises(error):
        fit("hydra.run.dir=stopped", model=model, data=(Faulty(lambda: signal.raise_signal(number)), PAIR[1]))
    assert "stopped', model=..., data=..., task=...).resume()" in capsys.readouterr().out
    run = ipu_core.load("stopped", model=model, data=PAIR, task=regression)
    assert run.summary["status"] == "interrupted" and run.summary["last_checkpoint"]
    assert weights(run.resume()) == weights(fit(model=model))


def process_state():
    loggers = map(logging.getLogger, (None, "ipu_core", "pytorch_lightning"))
    return {
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)],
        "places": (os.getcwd(), list(sys.path), list(sys.argv)),
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "hydra": (GlobalHydra.instance().hydra, HydraConfig.instance().cfg, hydra.version.getbase()),
        "resolver": OmegaConf.create({"time": "${now:%Y}"}).time,
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
    }


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_threads_give_the_same_bits_and_the_process_is_left_as_it_was(trainer):
    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 1))

    def train(*_):
        return weights(
            ipu_core.train("device=cpu", *SHORT, f"trainer={trainer}", model=model, data=PAIR, task=regression)
        )

    first = train()  # Libraries change some of the state as they are imported.
    logging.getLogger("pytorch_lightning").setLevel(logging.INFO)
    with hydra.initialize(config_path=None, version_base="1.2"):
        OmegaConf.register_new_resolver("now", lambda _: "the caller's", replace=True)
        before = process_state()
        with ThreadPoolExecutor(2) as pool:
            assert [train(), *pool.map(train, range(2))] == [first] * 3
        assert process_state() == before


def test_importing_the_package_loads_no_library(tmp_path):
    code = "import sys, ipu_core; print(*sys.modules); from ipu_core import *; print(*sys.modules)"
    bare, used = (set(line.split()) for line in python("-c", code, cwd=tmp_path).stdout.splitlines())
    assert not bare & {"torch", "numpy", "hydra", "omegaconf", "ipu_core.api"}
    assert "hydra" in used and "torch" not in used
