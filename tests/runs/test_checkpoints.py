"""What is kept on the disk, what can go wrong with it, and the folders of released versions."""

import importlib.util
import json
import random
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import TINY_DATA, Run, python, resume

from ipu_core.cli import main
from ipu_core.runs.checkpoints import Checkpoints, Damaged, read_checkpoint
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.tensor_files import in_pieces

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"
SHORT = [*TINY_DATA, "epochs=2", "checkpoint.every_steps=4", "checkpoint.keep=2"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("whole"), *SHORT)


@pytest.fixture
def folder(whole, tmp_path):
    """As a kill just after the last checkpoint would leave it."""
    copy = shutil.copytree(whole.folder, tmp_path / "copy")
    (copy / "model.safetensors").unlink()
    return copy


def names(folder):
    return [path.name for path in Checkpoints(folder).paths()]


def test_a_file_written_in_pieces_is_the_librarys_byte_for_byte():
    choices = random.Random(0)
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double]
    for count in range(1, 30):
        tensors = {}
        for _ in range(count):
            shape = [choices.randrange(4) for _ in range(choices.randrange(4))]
            made = (torch.rand([*shape, 2]) * 3).to(choices.choice(dtypes))
            name = "".join(choices.choices('ab/._"\\é', k=5))
            tensors[name] = choices.choice([made, made[..., 1], made.transpose(0, -1), *tensors.values()][:4])
        packed = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        assert b"".join(in_pieces(tensors)) == safetensors.torch.save(packed)


def test_the_last_few_and_the_best_are_kept(tmp_path):
    stored, choices, accuracies = Checkpoints(tmp_path), random.Random(0), {}
    for step in range(1, 40):
        scored = choices.random() < 0.5
        if scored:
            accuracies[step] = choices.choice([0.1, 0.2, step / 100])
        last = max(accuracies, default=0)
        scores = {"val_accuracy": accuracies.get(last), "val_loss": 1.0}
        stored.write({"step": step, "unscored": False, "scored_step": last, "scores": scores}, b"w", b"s", keep=3)
        best = [max(accuracies, key=accuracies.get)] if accuracies else []
        expected = sorted({*range(max(1, step - 2), step + 1), *best})
        assert sorted(path.name for path in stored.folder.iterdir()) == [f"step_{each:08d}" for each in expected]


def test_any_damage_to_any_file_is_noticed(folder):
    path, choices = Checkpoints(folder).paths()[-1], random.Random(0)
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=path, check=True)
    for file in sorted(path.iterdir()):
        content = file.read_bytes()
        places = [choices.randrange(len(content) - 1) for _ in range(5)]
        flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
        for damaged in [None, *flipped, *(content[:at] for at in places)]:
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(Damaged, match=path.name):
                read_checkpoint(path)
        file.write_bytes(content)
    assert read_checkpoint(path).progress["step"] == 18


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(folder, whole, capsys):
    (folder / "checkpoints/step_00000018/state.safetensors").write_bytes(b"")
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 19, "train_l')
    run = resume(folder)
    assert "step_00000018 is damaged: state.safetensors" in capsys.readouterr().err
    assert run.summary["resumes"][0]["step"] == 16
    assert run.column("step") == list(range(1, 19))
    assert (folder / "model.safetensors").read_bytes() == (whole.folder / "model.safetensors").read_bytes()
    assert len(list(folder.glob("checkpoints/damaged_step_00000018*"))) == 1
    assert len((folder / "metrics.dropped.jsonl").read_text().splitlines()) == 2


def test_with_no_whole_checkpoint_nothing_is_touched(folder, whole, capsys):
    for path in Checkpoints(folder).paths():
        (path / "SHA256SUMS").unlink()
    assert resume(folder).code == 2
    assert "No whole checkpoint is left" in capsys.readouterr().err
    assert Run.at(folder).metrics == whole.metrics


def test_newer_formats_are_refused(folder, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ipu_core.runs.checkpoints.FORMAT", 2)
        Checkpoints(folder).write({"step": 19, "unscored": False}, b"", b"", keep=9)
    assert resume(folder).code == 2
    assert "step_00000019 has format 2, but this ipu-core reads up to 1" in capsys.readouterr().err
    (folder / "summary.json").write_text(json.dumps({"format": 2}))
    assert resume(folder).code == 2
    assert f"The run {folder} has format 2" in capsys.readouterr().err


def test_a_write_that_fails_harms_no_checkpoint(folder, capsys):
    before, limits = names(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    script = f"""
import resource, sys
from ipu_core.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, {limits[1]}))  # The optimiser's state is larger.
sys.exit(main(["resume", {str(folder)!r}, "epochs=3"]))
"""
    result = python("-B", "-c", script, cwd=folder.parent)
    assert result.returncode == 1
    assert "Cannot write" in result.stderr
    assert "Traceback" not in result.stderr
    assert "To go on from step_00000018" in result.stdout
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == before
    assert resume(folder).column("step") == list(range(1, 28))


def test_two_processes_cannot_write_to_one_run(folder):
    held = RunFolder(folder, None)
    result = python("-m", "ipu_core", "resume", str(folder), cwd=folder.parent)
    held.close()
    assert (result.returncode, "Another process is writing" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ipu_core.models.CNN", "leaves_a_mark.Net", "add --trust-code"),
        ("ipu_core.models.CNN", "ipu_core.models.CNN\n  x: {_target_: leaves_a_mark.Net}", "Unknown key model.x"),
        ("ipu_core.models.CNN", "ipu_core.cli.main.importlib.import_module", "not one of ours"),
        ("seed: 0", "seed: !!python/object/apply:leaves_a_mark.Net []", "config.yaml is damaged"),
    ],
)
def test_someone_elses_run_runs_no_code(old, new, message, folder, capsys, monkeypatch):
    (folder / "leaves_a_mark.py").write_text("from ipu_core.models import CNN as Net")
    monkeypatch.chdir(folder)
    monkeypatch.delitem(sys.modules, "leaves_a_mark", raising=False)
    (folder / "config.yaml").write_text((folder / "config.yaml").read_text().replace(old, new))
    assert resume(folder).code == 2
    assert message in capsys.readouterr().err
    assert "leaves_a_mark" not in sys.modules
    assert resume(folder, "--trust-code").code == (0 if "trust" in message else 2)


@pytest.mark.parametrize("trainer", ["poptorch", "tensorflow"])
def test_a_stopped_run_of_format_1_resumes_and_evaluates(trainer, tmp_path, capsys):
    """The fixtures never change. `unbroken.json` is what the release that wrote them got without the stop."""
    if trainer == "tensorflow" and not importlib.util.find_spec("tensorflow"):
        pytest.skip("needs TensorFlow")
    run = resume(shutil.copytree(FIXTURES / f"stopped_{trainer}", tmp_path / "run"))
    unbroken = json.loads((FIXTURES / "unbroken.json").read_text())[trainer]
    assert (run.code, run.summary["resumes"][0]["step"]) == (0, 4)
    for name, values in unbroken.items():
        assert run.column(name) == pytest.approx(values, abs=3e-3)  # Another processor may round a few values apart.
    capsys.readouterr()
    assert main(["evaluate", str(run.folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["val_loss"] == run.summary["val_loss"]


def test_a_run_from_before_checkpoints_still_opens(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "first_release", tmp_path / "run")
    recorded = Run.at(folder).column("train_loss")
    assert resume(folder).code == 0
    assert resume(folder, "epochs=3").code == 2
    assert "weights_from" in capsys.readouterr().err
    (folder / "summary.json").write_text('{"format": 1, "status": "interrupted"}')
    again = resume(folder)
    assert again.code == 0
    assert again.column("train_loss") == pytest.approx(recorded, abs=3e-3)
