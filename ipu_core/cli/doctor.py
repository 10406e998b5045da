"""`ipu-core doctor`"""

from __future__ import annotations

import argparse
import os
import platform
import textwrap
from typing import Iterator, NamedTuple, Sequence

import ipu_core
from ipu_core import numerics
from ipu_core.config.printing import printable
from ipu_core.paths import cache_dir
from ipu_core.runs import outcome

from .extras import EXTRAS
from .saved_runs import reserved_stdout

_INSTRUCTIONS = {"avx512": "AVX-512", "avx2": "AVX2"}
_INDENT = 19


class Finding(NamedTuple):
    subject: str
    found: str
    cost: str = ""  # Empty unless something is lacking.


def doctor(arguments: Sequence[str]) -> int:
    description = "Say what this machine has for ipu-core, and what each gap costs. A gap is no error."
    argparse.ArgumentParser(prog="ipu-core doctor", description=description).parse_args(arguments)
    with reserved_stdout() as out:
        for check in (_devices, _kernels, _extras):
            for subject, found, cost in check():
                text = "\n".join(map(printable, found.splitlines())) + (f"\n-> {cost}" if cost else "")
                print(subject.ljust(_INDENT) + textwrap.indent(text, " " * _INDENT).lstrip(), file=out, flush=True)
        print("\nThe extras were looked up, and not imported. Their versions were not checked.", file=out)
    return outcome.FINISHED


def _devices() -> Iterator[Finding]:
    import torch

    from ipu_core import backend

    yield Finding("ipu-core", f"{ipu_core.__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    device = backend.select("auto")
    if device.emulated:
        cost = f"Runs emulate the IPU on {device.kind}, which says nothing of an IPU's speed. device=ipu is refused."
        yield Finding("SDK (PopTorch)", f"not in use ({device.reason})", cost)
    else:
        yield Finding("SDK (PopTorch)", "imported, and it finds an IPU")
    if torch.cuda.is_available():
        yield Finding("GPU", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))))
    else:
        found = "torch sees none" if torch.backends.cuda.is_built() else "not checked: this torch has no CUDA"
        yield Finding("GPU", found, "Emulation runs on the CPU, where large models are slow. device=cuda is refused.")


def _kernels() -> Iterator[Finding]:
    """Only a build shows that a compiler will do. The first run would make the same one."""
    cost = "Training is slower, and many times so below float32."
    try:
        numerics.library_path("numerics")
    except numerics.BuildError as error:
        yield Finding("Compiler", str(error), f"{cost} model=leaky_cnn is refused.")
        path = "torch"
    else:
        path = numerics.available_paths()[0]
        found = f"{os.environ.get('CXX') or 'c++'} built the rounding kernels, in {cache_dir()}"
        yield (
            Finding("Compiler", found)
            if path != "torch"
            else Finding("Compiler", f"{found}, but they fail to load", cost)
        )
    if path == "torch":
        yield Finding("Instruction set", "not checked: that needs the kernels")
    elif path in _INSTRUCTIONS:
        yield Finding("Instruction set", f"{platform.machine()} with {_INSTRUCTIONS[path]}")
    else:
        cost = "Rounding is slower, and torch's convolutions run in place of our faster ones."
        yield Finding("Instruction set", f"{platform.machine()} without AVX2", cost)


def _extras() -> Iterator[Finding]:
    for name, extra in EXTRAS.items():
        missing = extra.missing()
        cost = f"Needed for {extra.needed_for}: pip install 'ipu-core[{name}]'"
        yield Finding(f"Extra {name}", *((f"lacks {', '.join(missing)}", cost) if missing else ("installed",)))
