"""Dropout's masks, with the draws of torch's CPU generator, in a tenth of torch's time."""

from __future__ import annotations

import functools
import math
from typing import Sequence

import torch
from torch import Tensor

from .native import Library

_STATE_BYTES = 5056


def bernoulli(library: Library, shape: Sequence[int], probability: float) -> Tensor:
    """`torch.empty(shape).bernoulli_(probability)`, where `draws_as_torch`."""
    result, state = torch.empty(shape, dtype=torch.float32, device="cpu"), torch.get_rng_state()
    library.ipu_bernoulli(state.data_ptr(), result.data_ptr(), result.numel(), math.ceil(probability * 2**53))
    torch.set_rng_state(state)
    return result


@functools.lru_cache(maxsize=None)
def draws_as_torch(library: Library) -> bool:
    """Some builds of torch draw with MKL instead, which is fast already."""
    with torch.random.fork_rng(devices=[]):
        start = torch.default_generator.manual_seed(0).get_state()
        if len(start) != _STATE_BYTES:
            return False
        theirs, after = torch.empty(1000, dtype=torch.float32, device="cpu").bernoulli_(0.3), torch.get_rng_state()
        torch.set_rng_state(start)
        return torch.equal(bernoulli(library, [1000], 0.3), theirs) and torch.equal(torch.get_rng_state(), after)
