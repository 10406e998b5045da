"""`ipu-core run` and `stand_ins.install()`. Stand-ins are global, so each test has a process of its own."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import python

from ipu_core.cli import main
from ipu_core.paths import shipped_folder

SCRIPTS = Path(__file__).parents[2] / "experiments/plain_scripts"


def run(*arguments, cwd, **kwargs):
    return python("-m", "ipu_core", "run", *arguments, cwd=cwd, **kwargs)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def with_path(folder):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        (["tools/program.py", "--help", "two words"], "1 / 0"),
        (["-uW", "ignore::ImportWarning", "-m", "tools.program", "-I"], "sys.exit(7)"),
        (["tools/program.py"], "os.kill(os.getpid(), 15)"),
        (["missing.py"], ""),
    ],
)
def test_a_program_cannot_tell_it_from_python(arguments, ending, tmp_path):
    write(tmp_path / "site/sitecustomize.py", "MARK = 'the user has one too'")
    shown = "sys.argv, sys.path, __name__, __file__, input(), sys.modules['sitecustomize'].MARK, 'torch' in sys.modules"
    write(tmp_path / "tools/program.py", f"import os, sys\nprint({shown}, flush=True)\n{ending}")
    settings = dict(cwd=tmp_path, env=with_path(tmp_path / "site"), input="typed\n")
    ours, pythons = run(*arguments, **settings), python(*arguments, **settings)
    assert (ours.returncode, ours.stdout, ours.stderr) == (pythons.returncode, pythons.stdout, pythons.stderr)
    assert pythons.returncode != 0 and (not ending or "typed the user has one too False" in ours.stdout)


@pytest.mark.parametrize("arguments", [[], ["-I", "script.py"], ["-X", "dev", "-uE", "script.py"]])
def test_bad_arguments(arguments, capsys):
    assert main(["run", *arguments]) == 2
    assert "ipu-core run" in capsys.readouterr().err


CHILDREN = """
import multiprocessing, subprocess, sys

def work():
    import popart
    print("worker", int(popart.SyntheticDataMode.Zeros), flush=True)

if __name__ == "__main__":
    {setup}
    work()
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    subprocess.run([sys.executable, "-c", "import popart; print(popart.__name__)"], cwd="popart", check=True)
"""


@pytest.mark.parametrize("by_call", [False, True])
def test_workers_and_children_have_the_stand_ins(by_call, tmp_path):
    (tmp_path / "popart").mkdir()  # A mere folder is not the real module.
    setup = "from ipu_core.portable import stand_ins; stand_ins.install(); stand_ins.install()" if by_call else ""
    write(tmp_path / "program.py", CHILDREN.format(setup=setup))
    result = (python if by_call else run)("program.py", cwd=tmp_path)
    assert result.stdout == "worker 1\nworker 1\nipu_core.portable.popart\n", result.stderr


def test_a_real_sdk_wins_and_none_of_ours_is_mixed_with_it(tmp_path):
    write(tmp_path / "sdk/poptorch/__init__.py", "REAL = True")
    write(tmp_path / "sdk/horovod/__init__.py", "REAL = True")
    program = (
        "import poptorch, horovod; from importlib.util import find_spec as find; "
        "print(poptorch.REAL, horovod.REAL, *map(find, ['poptorch.optim', 'horovod.torch', 'popdist', 'popart']))"
    )
    result = run("-c", program, cwd=tmp_path, env=with_path(tmp_path / "sdk"))
    assert result.stdout == "True True None None None None\n", result.stderr


NAMES = """
import pytorch_lightning  # Before the call, as may happen in a notebook.
from ipu_core.portable import stand_ins
stand_ins.install()

import lightning as L
import lightning_graphcore
import poptorch.enums, poptorch.ops, poptorch.options, poptorch.poptorch_core
from lightning.pytorch.strategies import IPUStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from poptorch.optim import SGD
from pytorch_lightning.accelerators import IPUAccelerator
from pytorch_lightning.strategies.ipu import IPUStrategy as OldStrategy
from ipu_core import backend, portable

assert poptorch is portable.poptorch and SGD is portable.poptorch.optim.SGD
assert type(L.Trainer(accelerator="ipu", devices=2).strategy) is IPUStrategy is lightning_graphcore.IPUStrategy
trainer = pytorch_lightning.Trainer(strategy=OldStrategy())
assert type(trainer.accelerator) is IPUAccelerator
assert type(L.Trainer(accelerator="cpu").strategy).__name__ == "SingleDeviceStrategy"
assert poptorch.logger.level == 40 and not poptorch.ipuHardwareIsAvailable()
assert backend.select("auto").emulated

import torch

class LightningOne(pytorch_lightning.LightningModule):
    def validation_step(self, batch, _):
        return batch * 2

    def validation_step_end(self, output):
        return output.sum()

    def validation_epoch_end(self, outputs):
        self.log("total", torch.stack(outputs).sum())

    def training_step(self, batch, _):
        return poptorch.identity_loss(self.weight * batch, "sum")

    def training_epoch_end(self, outputs):
        self.log("losses", sum(each["loss"] for each in outputs).sum())

    def on_train_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
        self.log("last", outputs["loss"] + dataloader_idx)  # One loss for each replica.

    def on_validation_batch_start(self, batch, batch_idx, dataloader_idx):
        assert dataloader_idx == 0

    def configure_optimizers(self):
        return SGD(self.parameters(), lr=0.0)

class OldCallback(pytorch_lightning.Callback):
    loaders = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx):
        self.loaders.append(dataloader_idx)

module, rows = LightningOne(), torch.utils.data.DataLoader(torch.arange(9.0))
module.weight = torch.nn.Parameter(torch.ones(()))
plugin = pytorch_lightning.plugins.IPUPlugin(device_iterations=2)
trainer = pytorch_lightning.Trainer(ipus=2, plugins=[plugin], progress_bar_refresh_rate=0, max_epochs=2,
                                    logger=False, enable_checkpointing=False, enable_model_summary=False,
                                    callbacks=[OldCallback()])
trainer.fit(module, rows, rows)
expected = {"total": 2 * sum(range(8)), "losses": 2 + 3 + 6 + 7, "last": (6 + 7) / 2}
assert trainer.callback_metrics == expected and OldCallback.loaders == [0] * 4, trainer.callback_metrics

import poptorch._poplar_executor, popdist
from poptorch._impl import rewrapModelIfNecessary, unwrapModelIfNecessary

assert poptorch.ipuHardwareVersion() == 2 and poptorch._poplar_executor.PoplarExecutor is poptorch.PoplarExecutor
assert [popdist.execute_on_instances(each, max, 1, 2) for each in ({0}, [1, 2])] == [2, None]
poptorch.logger.error("shown")
try:
    poptorch.inferenceModel(torch.nn.Linear(1, 1)).weight.replicaGrouping(poptorch.CommGroupType.NoGrouping, 0, 0)
except poptorch.Error as error:
    print(str(error).partition(":")[0])
try:
    import poptorch.absent
except ModuleNotFoundError as error:
    print(error)
"""


def test_the_names_that_programs_import(tmp_path):
    result = python("-c", NAMES, cwd=tmp_path, env={**os.environ, "POPTORCH_LOG_LEVEL": "ERR"})
    assert result.stdout == "replicaGrouping() cannot be emulated\nNo module named 'poptorch.absent'\n", result.stderr
    assert "[poptorch::python] [error] shown" in result.stderr


@pytest.mark.parametrize(
    ("script", "arguments", "least"),
    [
        ("lightning_minimal", ["--samples=1600", "--epochs=1", "--replicas=2"], 0.5),
        ("lightning_pipeline", ["--samples=1792", "--micro-batch=8", "--device-iterations=4"], 0.5),
        ("custom_op", ["--samples=1600", "--epochs=1", "--rate=0.05"], 0.5),
        ("vit_pretrain", ["--samples=2048", "--epochs=1"], 0.3),
    ],
)
def test_the_plain_scripts_learn(script, arguments, least, tmp_path):
    path = SCRIPTS / f"{script}.py"
    assert not re.search(r"(import|from) ipu_core", path.read_text())
    if script == "custom_op":
        subprocess.run(["make", "-C", shipped_folder("ops"), f"BUILD={tmp_path}"], check=True, capture_output=True)
        arguments = [*arguments, f"--library={tmp_path}/custom_ops.so"]
    result = run(path, *arguments, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert float(re.findall(r"Validation accuracy: ([\d.]+)", result.stdout)[-1]) > least
