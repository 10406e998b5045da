"""What `train` answers without training, and that its shortcuts through Hydra change no answer."""

import contextlib

import pytest

from ipu_core.cli import main
from ipu_core.config import patching as hydra_shortcuts
from ipu_core.config.groups import CONF


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(capsys, arguments):
    try:
        code = main(["train", *arguments.split()])
    except SystemExit as stop:
        code = stop.code
    return (code, *capsys.readouterr())


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "--hydra-help",
        "--cfg all experiment=vit_pretrain",
        "+ipu.replcas=2",
        "model=vitt",
        "seed=0,1",
        "-m seed=-1,-2",
    ],
)
def test_the_answer_is_plain_hydras(arguments, capsys, monkeypatch):
    quick = answer(capsys, arguments)
    monkeypatch.setattr(hydra_shortcuts, "taken", contextlib.nullcontext)
    assert answer(capsys, arguments) == quick
    assert quick[1] or quick[2]


@pytest.mark.parametrize("arguments", ["hydra.mode=MULTIRUN", "experiment=swept"])
def test_hydra_mode_still_starts_a_sweep(arguments, capsys, tmp_path):
    if "swept" in arguments:
        (tmp_path / "conf/experiment").mkdir(parents=True)
        (tmp_path / "conf/experiment/swept.yaml").write_text("# @package _global_\nhydra:\n  mode: MULTIRUN\n")
    assert "2 of 2 jobs cannot run" in answer(capsys, f"{arguments} seed=-1,-2")[2]


def test_the_bare_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "resume: continue a run" in capsys.readouterr().err


def test_no_shipped_file_sets_hydra_mode():
    """The shortcut that skips Hydra's search for it depends on this."""
    assert not [path for path in CONF.rglob("*.yaml") if "MULTIRUN" in path.read_text().upper()]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+ipu.replcas=2", "Did you mean ipu.replicas?"),
        ("+model.layers=2 -p ipu", "not a key of the chosen model"),
        ("debug=smoke +data.rot=x --resolve", "data.rot"),
    ],
)
def test_cfg_shows_the_config_and_warns_of_a_mistyped_key(arguments, message, capsys):
    code, shown, error = answer(capsys, f"{arguments} --cfg job")
    assert code == 0
    assert "micro_batch" in shown
    assert message in error


@pytest.mark.parametrize(
    "arguments", ["data=folder --cfg job", "debug=smoke --cfg job", "seed=-1 --cfg all", "seed=${nothing} -c hydra"]
)
def test_cfg_accepts_unfinished_values(arguments, capsys):
    code, shown, error = answer(capsys, arguments)
    assert (code, error) == (0, "")
    assert shown
