"""The torch device that stands in for the IPU."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

import torch

_device = torch.device("cpu")


def set_device(device: str | torch.device) -> None:
    """Emulate on `device` from now on. An executor stays on the device that it was compiled for."""
    global _device
    _device = torch.device(device)
    if _device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS repeats its results only with this.


def get_device() -> torch.device:
    return _device


@contextlib.contextmanager
def exact_on_gpus() -> Iterator[None]:
    """Float32 in place of TF32, which has float16's precision, and kernels that give the same bits each time."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    settings: list[tuple[Any, str, Any]] = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    if hasattr(cudnn, "conv"):  # Since torch 2.9, reading `allow_tf32` fails once a script has used these.
        settings += [(each, "fp32_precision", "ieee") for each in (matmul, cudnn.conv, cudnn.rnn)]
    else:
        settings += [(each, "allow_tf32", False) for each in (matmul, cudnn)]
    with contextlib.ExitStack() as undo:
        for owner, name, value in settings:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)  # Torch names any operation that has none.
        yield
