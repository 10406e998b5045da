"""`ipu-core doctor`"""

import configparser
import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import STAND_IN

from ipu_core import numerics
from ipu_core.cli import main
from ipu_core.cli.extras import EXTRAS


def findings(capsys):
    assert main(["doctor"]) == 0
    return dict(re.findall(r"^(\S.*?) {2,}(.*(?:\n .*)*)", capsys.readouterr().out, re.MULTILINE))


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_it_finds_the_compiler_and_the_processors_instructions(capsys):
    flags, found = set(Path("/proc/cpuinfo").read_text().split()), findings(capsys)
    expected = "with AVX-512" if "avx512dq" in flags else "with AVX2" if "avx2" in flags else "without AVX2"
    assert expected in found["Instruction set"]
    assert "built the rounding kernels" in found["Compiler"]
    assert "->" not in found["Compiler"]


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "Cannot run"), ("true", "wrote no library")])
def test_a_compiler_that_cannot_build_is_a_gap(compiler, cause, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path))
    found = findings(capsys)
    assert cause in found["Compiler"]
    assert "-> Training is slower" in found["Compiler"]
    assert found["Instruction set"].startswith("not checked")


@pytest.mark.parametrize(
    ("path", "subject", "text"), [("torch", "Compiler", "fail to load"), ("plain", "Instruction set", "without AVX2")]
)
def test_slow_kernels_are_a_gap(path, subject, text, capsys, monkeypatch):
    monkeypatch.setattr(numerics, "available_paths", lambda: [path])
    assert re.search(rf"{text}\n +-> ", findings(capsys)[subject])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (STAND_IN.format(available=True), "it finds an IPU"),
        (STAND_IN.format(available=False), "the SDK finds no IPU"),
        ("raise ImportError('libpoplar.so')", "fails to import (libpoplar.so)"),
    ],
    ids=["ipu", "no ipu", "broken"],
)
def test_it_says_how_far_the_sdk_works(source, expected, capsys, monkeypatch, tmp_path):
    (tmp_path / "poptorch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "poptorch", raising=False)
    try:
        found = findings(capsys)["SDK (PopTorch)"]
    finally:
        sys.modules.pop("poptorch", None)
    assert expected in found
    assert ("device=ipu is refused" in found) == (expected != "it finds an IPU")


@pytest.mark.parametrize(("has_cuda", "expected"), [(True, "torch sees none"), (False, "not checked")])
def test_it_denies_a_gpu_only_if_it_could_look(has_cuda, expected, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda)
    assert findings(capsys)["GPU"].startswith(expected)


def test_a_missing_extra_has_its_cost_and_remedy(capsys, monkeypatch):
    assert findings(capsys)["Extra tables"] == "installed"
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    found = findings(capsys)["Extra tables"]
    assert re.fullmatch(r"lacks pyarrow\n +-> Needed for data=table.*pip install 'ipu-core\[tables\]'", found)


def test_it_knows_every_extra():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    assert {*EXTRAS, "dev"} == set(setup["options.extras_require"])
