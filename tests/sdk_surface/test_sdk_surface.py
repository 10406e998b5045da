"""On the SDK, our code uses only what the real PopTorch has. The portable one has more, and would hide a slip."""

import ast
import sys
from pathlib import Path

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, resume
from real_api import excess
from watched_sdk import WatchedSdk

import ipu_core
from ipu_core import backend

ON_SDK = [*(each for each in TINY_DATA if each != "device=cpu"), "device=ipu", "data.train_samples=24"]
ON_SDK += ["data.val_samples=4", "ipu.micro_batch=2", "max_steps=1"]
TUNED = "ipu.optimizer_state=off_chip ipu.optimizer_sharding=true ipu.memory_proportion=0.3 ipu.executable_cache=cache"
MODULE = """
import pytorch_lightning as pl, torch

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(1200, 10)

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.linear(batch[0].flatten(1)), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameters())
"""
# Each run's overrides, and names that it must be seen to use.
RUNS = {
    "pipeline": (
        f"{' '.join(TINY_VIT)} ipu=pipeline2 ipu.replicas=2 {TUNED} ipu.recomputation=layers ipu.reduction=sum "
        "precision=fp16_sr precision.loss_scale=auto precision.momentum=float16 optimizer=vit_lamb mixup_alpha=0.5",
        "BeginBlock optim.LAMB identity_loss recomputationCheckpoint TensorLocationSettings.useOnChipStorage",
    ),
    "lightning": (
        "trainer=lightning optimizer.max_grad_norm=1",
        "IPUStrategy IPUStrategy.poptorch_models optim.AdamW optim.Optimizer.state_dict Options.Precision",
    ),
    "custom op": (
        "model=leaky_cnn optimizer=sgd optimizer.max_grad_norm=1 precision=mixed precision.momentum=float16 "
        "ipu.async_loading=true",
        "custom_op optim.SGD DataLoader.async_options PoplarExecutor.setOptimizer OutputMode.All",
    ),
    "ema": ("ema.decay=0.5 evaluation.every_steps=1 precision=fp16", "PoplarExecutor.copyWeightsToHost"),
    "own module": ("trainer=lightning model._target_=own_module.Module optimizer=own", "optim.RMSprop"),
}


@pytest.fixture
def sdk(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_module.py").write_text(MODULE)
    yield WatchedSdk(monkeypatch)
    backend.select("cpu")
    sys.modules.pop("own_module", None)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_uses_only_the_real_api(name, sdk, tmp_path):
    overrides, expected = RUNS[name]
    run = Run(tmp_path / "run", *ON_SDK, *overrides.split())
    assert (run.code, run.summary["device"]) == (0, "ipu")
    if name == "lightning":
        assert resume(run.folder, "max_steps=2").code == 0
        assert "optim.Optimizer.load_state_dict" in sdk.used
    assert sdk.excess == set()
    assert set(expected.split()) <= sdk.used


SLIPS = """
poptorch = backend.poptorch()
model = torch.nn.Linear(1, 1)
options = poptorch.Options().deviceIterations(device_iterations=2)
options.Training.setConvolutionDithering(True)
poptorch.optim.SGD(model.parameters(), 0.1)._ipu_state()
poptorch.inferenceModel(model, options)._numerics_stats
poptorch.OverlapMode.NoOverlap
poptorch.BeginBlock(model, ipu_id=1)
"""


def test_the_watch_notices_what_is_not_listed(sdk):
    backend.select("ipu")
    exec(SLIPS, {"__name__": "ipu_core.slips", "backend": backend, "torch": torch})
    assert sdk.excess == {
        "Options.deviceIterations(device_iterations=)",
        "Options.Training.setConvolutionDithering",
        "optim.Optimizer._ipu_state",
        "PoplarExecutor._numerics_stats",
        "OverlapMode",
        "OverlapMode.NoOverlap",
    }


def dotted(node):
    """`optim.SGD` for `poptorch.optim.SGD` or `backend.poptorch().optim.SGD`, and None for what is not the SDK's."""
    path = []
    while isinstance(node, ast.Attribute):
        node, path = node.value, [node.attr, *path]
    root = node.func if isinstance(node, ast.Call) else node
    prefix = {"poptorch": [], "popdist": ["popdist"]}.get(getattr(root, "id", None) or getattr(root, "attr", None))
    return ".".join([*prefix, *path]) if path and prefix is not None else None


def uses_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and dotted(node.func):
            yield dotted(node.func), len(node.args), [each.arg for each in node.keywords if each.arg]
        elif dotted(node):
            yield dotted(node), 0, []


def test_the_source_names_only_the_real_api_on_paths_that_no_run_takes_too():
    package = Path(ipu_core.__file__).parent
    files = [path for path in package.rglob("*.py") if path.relative_to(package).parts[0] != "portable"]
    uses = [use for path in files for use in uses_in(path.read_text("utf-8"))]
    assert [each for use in uses for each in excess(*use)] == []
    assert {"AutoStage.AutoIncrement", "optim.Adam", "Error"} <= {name for name, *_ in uses}


def test_reading_the_source_notices_what_is_not_listed():
    source = "backend.poptorch().optim.LAMB(p, max_grad_norm=1); poptorch.isRunningOnIpu(1); popdist.getRank()"
    assert {each for use in uses_in(source) for each in excess(*use)} == {
        "optim.LAMB(max_grad_norm=)",
        "isRunningOnIpu with 1 arguments",
        "popdist.getRank",
    }
