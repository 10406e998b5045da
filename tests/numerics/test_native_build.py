import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ipu_core.numerics import BuildError, available_paths, build, library_path, use_path
from ipu_core.paths import cache_dir

PACKAGE = Path(build.__file__).parents[1]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def small_sources(tmp_path, monkeypatch):
    (tmp_path / "numerics.cpp").write_text(
        '#include "answer.h"\nextern "C" __attribute__((visibility("default"))) int answer() { return kAnswer; }'
    )
    (tmp_path / "answer.h").write_text("const int kAnswer = 1;")
    monkeypatch.setattr(build, "source_dir", lambda: tmp_path)
    return tmp_path


def run_python(code, folder):
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_every_instruction_set_of_this_cpu_is_offered():
    if not Path("/proc/cpuinfo").exists():
        pytest.skip("needs Linux to list the CPU's features")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512f", "avx512dq"}, "avx2": {"avx2", "fma"}, "plain": set(), "torch": set()}
    assert available_paths() == [path for path, needed in needs.items() if needed <= flags]


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="custom_ops"):
        library_path("custom")
    with pytest.raises(ValueError, match="plain"), use_path("sse"):
        pass


def test_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("IPU_CORE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_dir() == tmp_path / ".cache" / "ipu-core"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_dir() == tmp_path / "xdg" / "ipu-core"
    monkeypatch.setenv("IPU_CORE_CACHE", str(tmp_path / "own"))
    assert cache_dir() == tmp_path / "own"


def test_a_library_is_rebuilt_only_when_a_source_or_the_compiler_changes(cache, small_sources, monkeypatch):
    first = library_path("numerics")
    inode = first.stat().st_ino
    assert library_path("numerics").stat().st_ino == inode
    (small_sources / "answer.h").write_text("const int kAnswer = 2;")
    second = library_path("numerics")
    assert [ctypes.CDLL(str(path)).answer() for path in (first, second)] == [1, 2]
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++") + " -g")
    assert library_path("numerics") not in (first, second)


def test_a_change_in_a_header_of_a_subfolder_rebuilds_it(cache, small_sources):
    (small_sources / "inner").mkdir()
    (small_sources / "answer.h").write_text('#pragma once\n#include "inner/first.h"')
    (small_sources / "inner/first.h").write_text('#include "../answer.h"\n  # include "value.inc"')
    for value in (3, 4):
        (small_sources / "inner/value.inc").write_text(f"const int kAnswer = {value};")
        assert ctypes.CDLL(str(library_path("numerics"))).answer() == value


def test_failures_name_their_cause(cache, small_sources, monkeypatch):
    (small_sources / "answer.h").write_text("#error no answer today")
    with pytest.raises(BuildError, match="no answer today"):
        library_path("numerics")
    assert not list(cache.glob("*.so"))
    monkeypatch.setenv("IPU_CORE_CACHE", str(small_sources / "answer.h"))
    with pytest.raises(BuildError, match="IPU_CORE_CACHE"):
        library_path("numerics")
    monkeypatch.setenv("CXX", str(small_sources / "absent"))
    with pytest.raises(BuildError, match="set CXX"):
        library_path("numerics")


def test_processes_of_an_installed_package_share_one_build(cache, tmp_path, monkeypatch):
    installed = tmp_path / "site" / "ipu_core"
    shutil.copytree(PACKAGE / "numerics", installed / "numerics")
    shutil.copytree(build.source_dir(), installed / "ops")
    for name in ("__init__.py", "paths.py"):
        shutil.copy(PACKAGE / name, installed)
    compiler = tmp_path / "logging-compiler"
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/log"\nexec {os.environ.get("CXX", "c++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    # Importing the module on its own spares each process the import of torch.
    code = "import sys; sys.path.insert(1, '../..'); import build, ctypes; "
    code += "ctypes.CDLL(str(build.library_path('custom_ops'))).ipu_host_ops"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_python, [code] * 4, [installed / "numerics"] * 4))
    assert (tmp_path / "log").read_text().count(str(installed / "ops" / "leaky_relu.cpp")) == 1
    assert len(list(cache.glob("*.so"))) == 1


def test_without_a_compiler_there_is_one_notice(cache, monkeypatch):
    monkeypatch.setenv("CXX", str(cache / "absent"))
    code = (
        "import logging, torch; from ipu_core.numerics import *; logging.basicConfig()\n"
        "x = round_half_(round_half_(torch.tensor([[1e9]])))\n"
        "print(x.item(), matmul_half_partials(x, -x).item(), available_paths())"
    )
    result = run_python(code, PACKAGE.parent)
    assert result.stdout.strip() == "65504.0 -65504.0 ['torch']"
    assert result.stderr.count("WARNING:ipu_core.numerics:") == 1
    assert "set CXX" in result.stderr


def test_only_a_real_build_is_announced(cache, small_sources, caplog):
    for _ in range(2):
        library_path("numerics")
    assert caplog.text.count("Building the C++ library") == 1
