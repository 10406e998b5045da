"""What the tests of the kernels share."""

import contextlib

import numpy as np
import torch

from ipu_core.numerics import Keys, available_paths, use_path


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def on_every_path(call):
    """Call on one thread with each instruction set that this CPU has, and with torch operations."""
    results = []
    for path in available_paths():
        with use_path(path), threads(1):
            results.append(call())
    return results


def keys_for(key):
    return None if key is None else Keys([key])


def halves(rng, shape, scale=1.0):
    return (rng.standard_normal(shape) * scale).astype(np.float16).astype(np.float32)


def in_random_layout(rng, values):
    """Copy into a tensor with shuffled dimensions and sometimes gaps. Return it and its whole buffer."""
    order = rng.permutation(values.ndim)
    steps = rng.choice([1, 2], values.ndim, p=[0.85, 0.15])
    margins = rng.choice([0, 1], values.ndim, p=[0.85, 0.15])
    buffer = torch.full([values.shape[d] * steps[d] + margins[d] for d in order], 0.1)
    view = buffer.permute(np.argsort(order).tolist())
    view = view[tuple(slice(int(margin), None, int(step)) for margin, step in zip(margins, steps))]
    return view.copy_(torch.from_numpy(values)), buffer
