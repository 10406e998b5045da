"""Sizes that would hang a command or exhaust the memory, and mistakes in a user's config files."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, config_of

from ipu_core.assembly.components import build_data
from ipu_core.assembly.footprint import least_values
from ipu_core.assembly.network import build_network
from ipu_core.cli import main
from ipu_core.config import InputError, limits

HEADER = "# @package _global_\n"
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))
DOUBLING = "a0: x\n" + "".join(f"a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in range(1, 40))
RELEASED = Path(__file__).parents[1] / "fixtures/format1/first_release"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/experiment").mkdir(parents=True)


def refusal(capsys, *arguments):
    before = set(Path().iterdir())
    try:
        code = main(arguments)
    except SystemExit as stop:
        code = stop.code
    errors = capsys.readouterr().err
    assert code == 2 and "Traceback" not in errors and set(Path().iterdir()) == before
    return errors


PRESETS = {
    "no header": ("epochs: 3\n", "Add `# @package _global_` as the first line"),
    "no header, with a group": ("defaults:\n  - override /model: vit\n", "first line of experiment/mine.yaml"),
    "quoted number": (HEADER + 'epochs: "5"', 'epochs="5" is text, and must be a whole number'),
    "quoted in a list": (HEADER + 'optimizer: {betas: ["0.9", 0.99]}', "Remove the quotes"),
    "quoted flag": (HEADER + 'require: {fits: "True"}', "Remove the quotes"),
    "quoted and wrong": (HEADER + 'epochs: "five"', "epochs=five is not allowed"),
    "deep": (HEADER + "x: " + "[" * 150 + "]" * 150, "mine.yaml is nested too deeply"),
    "aliases": (HEADER + ALIASES, "mine.yaml has too many values"),
    "alias in itself": (HEADER + "a: &a [*a]", "is inside the value that it stands for"),
    "includes itself": (HEADER + "defaults: [mine]", "include themselves"),
    "interpolations": (HEADER + DOUBLING, "too many interpolations"),
}


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("command", ["train", "plan"])
def test_a_bad_preset_is_refused_with_its_cause(command, name, capsys):
    text, message = PRESETS[name]
    Path("conf/experiment/mine.yaml").write_text(text)
    assert message in refusal(capsys, command, "experiment=mine")


def test_showing_a_resolved_config_is_limited_too(capsys):
    Path("conf/experiment/mine.yaml").write_text(HEADER + DOUBLING)
    assert "too many interpolations" in refusal(capsys, "train", "experiment=mine", "--cfg", "job", "--resolve")
    assert main(["train", "--cfg", "all", "--resolve"]) == 0


def test_the_preset_in_the_docs_works(capsys):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    Path("conf/experiment/mine.yaml").write_text(page.split("```yaml\n")[1].split("```")[0])
    assert main(["train", "experiment=mine", "--cfg", "job"]) == 0
    shown = capsys.readouterr()
    assert "layers: 6" in shown.out and "stages: 2" in shown.out and "Warning" not in shown.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=vit model.layers=100000", "from 1 to 256"),
        ("model=resnet model.layers=100004", "from 1 to 2,000"),
        ("ipu.device_iterations=1000000", "32,000,000 samples in a call"),
        ("-m seed=range(100000)", "too many jobs"),
        ("-m seed=range(30) epochs=range(1,30) max_steps=range(1,30)", "too many jobs"),
        ("-m optimizer.lr=shuffle(range(0,1,1e-12))", "too many jobs"),
        pytest.param("+x=" + "[" * 500 + "]" * 500, "nested too deeply", id="deep value"),
        pytest.param("+x" + ".a" * 500 + "=1", "nested too deeply", id="deep key"),
        ("model=vit model.width=262144", "This model would take at least"),
        ("model=vit model.patch_size=1 data.image_size=1024", "This model would take at least"),
        ("data=synthetic data.train_samples=10000000000", "The synthetic data would take at least"),
        # These leave no empty runs/ or sweeps/ either.
        ("data=synthetic data.image_size=8", "at least 17 pixels"),
        ("data=synthetic data.image_size=8 hydra.run.dir=a/b/c", "at least 17 pixels"),
        ("-m seed=0,1 model.layers=2", "model.layers is not a key of the chosen model"),
        ("-m model=cnn,vit model.layers=2 hydra/launcher=basic", "1 of 2 jobs cannot run"),
        ("-m seed=0,1 sweep.jbos=2", "Did you mean sweep.jobs?"),
    ],
)
def test_refusals_leave_nothing_behind(arguments, message, capsys):
    assert message in refusal(capsys, "train", *arguments.split())


def test_an_empty_folder_of_the_users_own_stays(capsys):
    Path("runs").mkdir()
    refusal(capsys, "train", "data=synthetic", "data.image_size=8")


def test_a_key_is_checked_against_the_swept_options():
    small = ["model.layers=1", "model.width=12", "model.mlp_width=8", "max_steps=1", "hydra/launcher=basic"]
    assert main(["train", "-m", "model=vit,vit_b16", *small, *TINY_DATA, "hydra.sweep.dir=out"]) == 0
    assert all("layers: 1\n" in Path(f"out/{number}/config.yaml").read_text() for number in (0, 1))


def test_saved_files_and_evaluations_have_limits_too(capsys):
    shutil.copytree(RELEASED, "run")
    assert "limit on padding" in refusal(capsys, "evaluate", "run", "ipu.micro_batch=1000000")
    Path("run/config.yaml").write_text(ALIASES)
    assert "too many values" in refusal(capsys, "resume", "run")
    Path("run/summary.json").write_text("[" * 100_000)
    assert "is damaged" in refusal(capsys, "evaluate", "run")
    Path("run/sweep.yaml").write_text("[" * 150 + "]" * 150)
    assert "nested too deeply" in refusal(capsys, "report", "run")


def test_depth_is_counted_exactly_and_through_aliases():
    def direct(levels):
        return b"[" * levels + b"]" * levels

    def aliased(levels):
        return ("- &a2 []\n" + "".join(f"- &a{n} [*a{n - 1}]\n" for n in range(3, levels + 1))).encode()

    for nested in (direct, aliased):
        limits.check_yaml(nested(32), "x")
        with pytest.raises(InputError, match="too deeply"):
            limits.check_yaml(nested(33), "x")


@pytest.mark.parametrize("model", [["model=cnn"], ["model=leaky_cnn"], ["model=resnet", "model.layers=20"], TINY_VIT])
def test_the_footprint_is_a_lower_bound(model):
    config = config_of(*TINY_DATA, *model)
    data = build_data(config)
    network, kept = build_network(config.model, config.seed, data).model, {}
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), lambda x: x):
        network(torch.randn(64, 3, 20, 20))
    weights, activations = least_values(config.model, data)
    assert weights <= sum(each.numel() for each in network.parameters())
    assert 0 < 64 * activations <= sum(each.numel() for each in kept.values())
