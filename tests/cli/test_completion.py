"""Completion: the words that it offers, and what real shells make of them."""

import contextlib
import os
import pty
import re
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import python

from ipu_core.cli import main
from ipu_core.cli.candidates import candidates
from ipu_core.cli.main import COMMANDS

# What is typed before Tab, and the line after it.
TYPED = {
    "tra": "train ",
    "train preci": "train precision",
    "train experim": "train experiment=",
    "train experiment=bas": "train experiment=baseline ",
    "train model.wi": "train model.width=",
    "train early": "train early_stopping.",
    "train -m ipu=single,rep": "train -m ipu=single,replicas4 ",
    "train data.root=data/mach": "train data.root=data/machines.csv ",
    "init x --template li": "init x --template lightning ",
    "predict x READ": "predict x README.md ",
}


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    main(["init", str(tmp_path / "project"), "--template", "table"])
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def on_the_path(tmp_path, monkeypatch):
    command = tmp_path / "ipu-core"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ipu_core "$@"\n')
    command.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("re", "report resume"),
        ("train model=n", "model=net"),
        ("train model.", "model._target_= model.width="),
        ("plan model=resnet,cnn model.l", "model.layers="),
        ("train +ipu.repl", "+ipu.replicas="),
        ("train ipu.strict=", "ipu.strict=false ipu.strict=true"),
        ("train logger=[wandb,t", "logger=[wandb,tensorboard"),
        ("train hydra.run.", "hydra.run.dir="),
        ("train --multi", "--multirun"),
        ("train --cfg j", "job"),
        ("init --template=ta", "--template=table"),
        ("completion ", "bash fish zsh"),
        ("train model=absent mod", "model="),
        ("train --config-dir ", ""),
        ("train 'data.root=a b", ""),
        ("resume ", ""),
        ("run script.py --", ""),
        ("absent ", ""),
    ],
)
def test_the_words_offered(line, expected):
    assert candidates(f"ipu-core {line}") == expected.split()


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"run"}))
def test_each_command_offers_its_flags(command):
    assert "--help" in candidates(f"ipu-core {command} --")


def test_a_saved_run_offers_its_own_keys():
    Path("saved").mkdir()
    Path("saved/config.yaml").write_text("model: {depth: 2}")
    assert candidates("ipu-core resume saved model.") == ["model.depth="]
    assert candidates("ipu-core evaluate saved exp") == []


def test_a_config_dir_adds_options_but_none_that_the_shell_would_read():
    Path("more/model").mkdir(parents=True)
    for name in ("x1", "x$(y)", "x y"):
        Path(f"more/model/{name}.yaml").write_text("size: 1")
    assert candidates("ipu-core train -cd more model=x") == ["model=x1"]
    assert candidates("ipu-core train --config-dir=more model=x1 model.") == ["model.size="]


def test_a_broken_project_still_offers_the_groups():
    Path("conf/config.yaml").write_text("defaults: [")
    assert candidates("ipu-core train opt") == ["optimizer="]


def test_it_imports_no_torch():
    ask = "[c.candidates(f'ipu-core {name} {word}') for name in c.COMMANDS for word in ('', '--')]"
    result = python("-c", f"import sys, ipu_core.cli.candidates as c; {ask}; print('torch' in sys.modules)", cwd=".")
    assert result.stdout == "False\n", result.stderr


@pytest.mark.parametrize(
    ("shell", "start"),
    [("bash --norc --noprofile", ":"), ("zsh -f", "bindkey -e; autoload compinit; compinit -u -D")],
    ids=["bash", "zsh"],
)
def test_tab_in_a_real_shell(shell, start, on_the_path, tmp_path):
    name = shell.split()[0]
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    # After Tab, mark the cursor's place, and make the line the argument of an echo.
    lines = [f"ipu-core {typed}\t@\x01echo \x05 >> ../lines" for typed in TYPED]
    keys = [f'{start}; eval "$(ipu-core completion {name})"', *lines, "exit"]
    ours, theirs = pty.openpty()
    settings = {**os.environ, "PS1": "ready> ", "TERM": "xterm", "HOME": str(tmp_path), "INPUTRC": os.devnull}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen([*shell.split(), "-i"], env=settings, start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            os.write(ours, "".join(f"{line}\n" for line in keys).encode())
            with contextlib.suppress(OSError):  # The terminal closes as the shell exits.
                while select.select([ours], [], [], 600)[0] and os.read(ours, 4096):
                    pass
        finally:
            process.kill()
            os.close(ours)
    assert re.findall(r"ipu-core (.*)@", (tmp_path / "lines").read_text()) == list(TYPED.values())


@pytest.mark.skipif(not shutil.which("fish"), reason="needs fish")
def test_in_a_real_fish(on_the_path):
    lines = ["train model=n", "train model.wi", "train data.root=data/mach"]
    script = "ipu-core completion fish | source" + "".join(f"; complete -C 'ipu-core {line}'" for line in lines)
    result = subprocess.run(["fish", "--no-config", "-c", script], capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["model=net", "model.width=", "data.root=data/machines.csv"]
