"""Builds the C++ libraries in `ops/` on first use, into a cache."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterator, Sequence

from ipu_core.paths import cache_dir, shipped_folder

_COMMON_FLAGS = ("-std=c++17", "-fPIC", "-shared", "-fvisibility=hidden")
# The source file, then the flags. None assumes the building CPU, so a cache can be shared.
_LIBRARIES = {
    "numerics": ("numerics.cpp", *_COMMON_FLAGS, "-O2", "-ffp-contract=fast"),
    "tensorflow_ops": ("tensorflow_ops.cpp", *_COMMON_FLAGS, "-O2", "-ffp-contract=fast"),
    "layers": ("layers.cpp", *_COMMON_FLAGS, "-O3", "-ffp-contract=fast", "-fno-math-errno"),
    "rows": ("rows.cpp", *_COMMON_FLAGS, "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"),
    "custom_ops": ("leaky_relu.cpp", *_COMMON_FLAGS, "-O3", "-fno-trapping-math"),
}
# For the libraries that are built for one instruction set. On any other CPU, torch's own kernels are the better ones.
VECTOR_FLAGS = {
    "avx512": ("-mavx512f", "-mavx512dq", "-mfma", "-DIPU_LANES=16"),
    "avx2": ("-mavx2", "-mfma", "-DIPU_LANES=8"),
}

_log = logging.getLogger(__name__)


class BuildError(RuntimeError):
    """A C++ library could not be built."""


def source_dir() -> Path:
    folder = shipped_folder("ops")
    if not (folder / "numerics.cpp").is_file():
        raise BuildError(f"The C++ sources are missing from {folder}. Reinstall ipu-core.")
    return folder


def library_path(name: str, extra_flags: Sequence[str] = ()) -> Path:
    """Return the path of one of our libraries, building it if the cache lacks it."""
    if name not in _LIBRARIES:
        raise ValueError(f"Unknown library {name!r}. Choose from: {', '.join(_LIBRARIES)}.")
    source, *flags = _LIBRARIES[name]
    source_path = source_dir() / source
    compiler = _compiler()
    library = cache_dir().absolute() / f"{name}-{_fingerprint(source_path, compiler, [*flags, *extra_flags])}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            _log.warning(f"Building the C++ library {name!r}, which takes some seconds. Later runs reuse it.")
            with _one_builder(library.with_suffix(".lock")):
                if not library.exists():
                    _compile([*compiler, *flags, str(source_path), *extra_flags], library)
    except OSError as error:
        raise BuildError(
            f"Cannot write to the cache {library.parent}: {error}. Set IPU_CORE_CACHE to a writable folder."
        ) from error
    return library


def _compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX={os.environ['CXX']!r} is not a valid command: {error}.") from error


def _fingerprint(source: Path, compiler: list[str], flags: list[str]) -> str:
    machine = (sys.platform, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr((compiler, _run([*compiler, "--version"]), flags, machine)).encode())
    for path in _with_includes(source):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _with_includes(source: Path) -> list[Path]:
    """The source and all that it includes by a relative path, at any depth. Library headers are not found that way."""
    files = [source.resolve()]
    for file in files:  # The list grows as it is read.
        for name in re.findall(rb'^\s*#\s*include\s*"(.+?)"', file.read_bytes(), re.MULTILINE):
            included = (file.parent / os.fsdecode(name)).resolve()
            if included.is_file() and included not in files:
                files.append(included)
    return files


def _compile(command: list[str], library: Path) -> None:
    # The rename is atomic, so no process ever loads a half-written file.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        _run([*command, "-o", str(built)])
        if not built.exists():
            raise BuildError(f"`{shlex.join(command)}` wrote no library. Set CXX to a C++17 compiler.")
        os.replace(built, library)


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(
            f"Cannot run the C++ compiler {command[0]!r}: {error.strerror}. Install g++ or clang, or set CXX."
        ) from error
    if result.returncode:
        details = result.stderr.strip()[:2000]
        raise BuildError(f"`{shlex.join(command)}` failed with status {result.returncode}.\n{details}".strip())
    return result.stdout


@contextlib.contextmanager
def _one_builder(lock_path: Path) -> Iterator[None]:
    """Make other processes wait for this build. Where files cannot be locked, they only repeat the work."""
    with lock_path.open("a") as lock:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
