"""What `train` answers without training."""

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from ipu_core.cli import main, train


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(capsys, arguments):
    try:
        code = main(["train", *arguments.split()])
    except SystemExit as stop:
        code = stop.code
    return (code, *capsys.readouterr())


def test_the_quick_help_is_plain_hydras(capsys, monkeypatch):
    quick = answer(capsys, "--help")
    monkeypatch.setattr(train, "_group_options", ConfigLoaderImpl.get_group_options)
    assert answer(capsys, "--help") == quick
    assert ", cnn, " in quick[1]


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
