"""Runs whose stages are spread over processes, against the same runs in one."""

import re
import signal
import sys
from pathlib import Path

import pytest
from helpers import Run, assert_close, resume, signal_at
from launching import SECONDS, as_open_mpi_would, command, commands, raising, saved_shapes
from safetensors.torch import load_file
from stage_settings import DROPOUT, GPT2, HALF, HAS_TRANSFORMERS, NEEDS_PIPELINING, VIT

from ipu_core.training.loop import Loop

pytestmark = NEEDS_PIPELINING

TESTS = Path(__file__).parents[1]
MODELS = {"vit": VIT, **({"gpt2": GPT2} if HAS_TRANSFORMERS else {})}
LAYOUTS = {"2": (2, 2), "4": (4, 4), "2x2": (4, 2)}  # Processes in all, and in a pipeline.
SMALL_MODELS = "plain draws draws_that_vmap_refuses buffers half saturating delayed_scaling lamb_with_frozen_stages"
# With traps, one process fuses no micro batches, and so sums in the same order as several.
EXACT = [*HALF, "precision.exceptions=true"]
IN_A_PASS = "from ipu_core.portable.poptorch._stages.passes import Passes; Passes.backward = lambda *_: "
FREEZE_IN_A_PASS = IN_A_PASS + f"__import__('signal').raise_signal({int(signal.SIGSTOP)})"


def assert_same(run, reference, tolerance=1e-5):
    assert run.summary["status"] == "finished", run.summary["error"]
    assert_close(run.weights, reference.weights, tolerance)
    for name in ("step", "train_loss", "val_loss", "loss_scale"):
        assert_close(run.column(name), reference.column(name), tolerance)
    assert_close(run.summary.get("test_loss"), reference.summary.get("test_loss"), tolerance)
    assert saved_shapes(run) == saved_shapes(reference)


def assert_same_first_loss(run, reference):
    """To the last bits of its own float32 mean. Other random bits in the model would change it far more."""
    assert_close(run.column("train_loss")[0], reference.column("train_loss")[0], 5e-7)


def state_of(run):
    return load_file(run.folder / "checkpoints" / run.summary["last_checkpoint"] / "state.safetensors")


def train_both(folder, size, count, settings):
    """Each of the named settings in a launch, and in this process."""
    spread = f"ipu.stage_processes={count}"
    work = (command("train", *each, spread, f"hydra.run.dir={folder / name}") for name, each in settings.items())
    with as_open_mpi_would(size, *commands(*work), cwd=Path.cwd()) as processes:
        alone = {name: Run(folder / f"{name}_alone", *each) for name, each in settings.items()}
        processes.expect(*[0] * size)
    return {name: (Run.at(folder / name), alone[name]) for name in settings}


def test_two_processes_give_the_run_of_one(tmp_path):
    """One test, since starting processes is most of the cost."""
    vit = [*VIT, *DROPOUT["vit"], "ema.decay=0.5", "data.test_samples=9", "optimizer.max_grad_norm=0.5"]
    half = [*MODELS.get("gpt2", VIT), *DROPOUT[list(MODELS)[-1]], *EXACT, "trainer=lightning", "ipu.stages=2"]
    two = "ipu.stage_processes=2"
    with signal_at(Loop, "data_arrived", 2):
        assert Run(tmp_path / "begun_alone", *vit).summary["steps"] == 2
    in_a_stage = IN_A_PASS + "{}['here']"
    work = commands(
        command("train", *half, two, "ipu.report=true", "hydra.run.dir=half"),
        command("resume", "begun_alone", two),
        command("train", *vit, two, "checkpoint.every_steps=1", "hydra.run.dir=failed", fault=(1, 3, in_a_stage)),
    )
    with as_open_mpi_would(2, *work, cwd=tmp_path) as processes:
        alone, half_alone = Run(tmp_path / "alone", *vit), Run(tmp_path / "half_alone", *half)
        first, second = processes.expect(1, 1)

    half_run = Run.at(tmp_path / "half")
    assert_same(half_run, half_alone, tolerance=0)
    assert_close(state_of(half_run), state_of(half_alone), tolerance=0)
    assert half_run.column("gradients_flushed") == half_alone.column("gradients_flushed")
    assert max(half_alone.column("gradients_flushed")) > 0
    assert (half_run.summary["processes"], half_run.summary["stage_processes"]) == (2, 2)
    predicted, measured = (tmp_path / "half/execution_report.html").read_text().split("Measured timeline")
    assert "The pipeline's timeline" in predicted and "Step 3 " in measured
    assert len(re.findall("<title>micro batch 1: (forward|backward)", measured)) == 4

    assert_same(Run.at(tmp_path / "begun_alone"), alone)

    summary = Run.at(tmp_path / "failed").summary
    assert (summary["status"], summary["error"]) == ("failed", "Process 1 of 2: KeyError: 'here'")
    assert summary["last_checkpoint"] == "step_00000002" and "Traceback" not in first and "Traceback" in second
    assert_same(resume(tmp_path / "failed", "ipu.stage_processes=1"), alone)


def check_small_models(size, cases):
    with as_open_mpi_would(size, Path(__file__).with_name("stage_models.py"), *cases, PYTHONPATH=paths()) as processes:
        for output in processes.expect(*[0] * size):
            assert re.findall(r"(\S+) passed", output) == cases


def paths():
    return ":".join([str(TESTS), *sys.path])


def test_small_models_on_four_processes():
    check_small_models(4, ["plain@4", "half@4", "buffers@2"])


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_small_models(layout):
    size, count = LAYOUTS[layout]
    check_small_models(size, [f"{name}@{count}" for name in (*SMALL_MODELS.split(), "idle_stages", "refusals")])


@pytest.mark.long
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_transformers_end_with_the_weights_of_one_process(layout, tmp_path):
    size, count = LAYOUTS[layout]
    settings = {name: [*each, *DROPOUT[name], f"ipu.replicas={size // count}"] for name, each in MODELS.items()}
    settings.update({f"{name}_half": [*each, *HALF] for name, each in settings.items()})
    for name, (run, alone) in train_both(tmp_path, size, count, settings).items():
        if name in MODELS:
            assert_same(run, alone)
        else:
            assert_same_first_loss(run, alone)


@pytest.mark.long
def test_a_wide_model_has_the_first_loss_of_one_process_that_fuses(tmp_path):
    wide = [*VIT, *HALF, "model.width=256", "model.mlp_width=1024", "max_steps=1"]
    ((run, alone),) = train_both(tmp_path, 2, 2, {"wide": wide}).values()
    assert alone.summary["fused_micro_batches"] > 1
    assert_same_first_loss(run, alone)


@pytest.mark.long
def test_a_frozen_process_stops_the_one_that_waits_for_its_values(tmp_path):
    frozen = command("train", *VIT, "ipu.stage_processes=2", "hydra.run.dir=run", fault=(1, 2, FREEZE_IN_A_PASS))
    with as_open_mpi_would(2, *commands(frozen), cwd=tmp_path, IPU_CORE_SILENCE_SECONDS=8) as processes:
        assert processes.each[0].wait(SECONDS) == 1
        processes.each[1].kill()
    assert Run.at(tmp_path / "run").summary["error"].startswith("Process 1 of 2 has not answered for 8 s")


@pytest.mark.long
def test_other_precisions_models_and_tasks(tmp_path, monkeypatch):
    monkeypatch.chdir(TESTS / "lightning_code")
    monkeypatch.syspath_prepend(Path.cwd())
    from stock import overrides, pair

    own_steps = [each for each in overrides(*pair("Classifier")) if "callbacks" not in each]
    settings = {
        "own_steps": [*own_steps, "epochs=2", "ipu.stages=2", "ipu.gradient_accumulation=3"],
        "weighted": [*VIT, "task.class_weights=balanced", "mixup_alpha=0.3", "ipu.device_iterations=2"],
        "frozen": [*VIT, "model.freeze=true", "ema.decay=0.5", "optimizer.max_grad_norm=0.1"],
        "batch_norm": [*VIT[:5], "model=cnn", *VIT[-5:], "max_steps=1", "ema.decay=0.5", "ipu.replicas=2"],
        "fp8": [*VIT, "precision=fp8", "precision.products.history=2", "precision.exceptions=false", "max_steps=1"],
        "bf16": [*VIT, "precision=bf16_sr", "precision.exceptions=true", "ema.decay=0.5"],
    }
    for run, alone in train_both(tmp_path, 2, 2, settings).values():
        assert_same(run, alone)


@pytest.mark.long
def test_a_checkpoint_goes_on_under_any_other_processes(tmp_path):
    settings = [*VIT, *DROPOUT["vit"], "ipu.replicas=4", "ema.decay=0.5", "max_steps=7"]
    stop = {"code": 128 + signal.SIGTERM}
    work = commands(
        command(
            "train", *settings, "ipu.stage_processes=2", "hydra.run.dir=run", fault=(3, 2, raising("SIGTERM")), **stop
        ),
        command("resume", "run", "ipu.stage_processes=1", fault=(0, 4, raising("SIGTERM")), **stop),
        command("resume", "run", "ipu.stage_processes=4", fault=(2, 6, raising("SIGTERM")), **stop),
    )
    with as_open_mpi_would(4, *work, cwd=tmp_path) as processes:
        alone = Run(tmp_path / "alone", *settings)
        processes.expect(*[128 + signal.SIGTERM] * 4)
    run = resume(tmp_path / "run", "ipu.stage_processes=1")
    assert [each["step"] for each in run.summary["resumes"]] == [2, 4, 6]
    assert_same(run, alone)


@pytest.mark.long
@pytest.mark.skipif(not HAS_TRANSFORMERS, reason="needs transformers")
def test_pretrained_models(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "models")
    from tiny_transformers import CAUSAL, MASKED, checkpoint, keys_for

    settings = {"vit": [*VIT, f"model.pretrained={Run(tmp_path / 'first', *VIT).folder}", "data.classes=3"]}
    for name, head, more in (("gpt2", CAUSAL, []), ("llama", CAUSAL, ["model.lora.rank=2"]), ("bert", MASKED, [])):
        folder = tmp_path / f"{name}_files"
        folder.mkdir()
        checkpoint(folder, name, head)
        settings[name] = [*keys_for(folder, head), *more]
    for run, alone in train_both(tmp_path, 2, 2, settings).values():
        assert_same(run, alone)
