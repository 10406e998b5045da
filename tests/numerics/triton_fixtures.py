"""What the tests of the Triton kernel share."""

import collections
import functools

import numpy as np
import pytest
import torch
from kernel_fixtures import in_random_layout

from ipu_core.numerics import Keys, Tally, native, round_scaled, rounding, scaled, triton_choice

ONE_OF_EACH_RULE = [
    *((name, "none") for name in ("float16", "mxfp4", "mxfp8_rceil", "nvfp4")),
    ("float8_e4m3fnuz", "power_of_two"),
    ("float8_e5m2", "exact"),
]
SPECIAL = np.float32([0.0, -0.0, 1e-45, -1e-39, 2.0**-126])
NOT_FINITE = np.uint32([0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00123, 0x7F800001, 0x7FFFFFFF])


# A cache of its own, so that no other test's CPU tensors reach the kernel.
_choose = functools.lru_cache(maxsize=None)(triton_choice.triton_rounder.__wrapped__)


class Kernel:
    """Sends the tensors on a device through the kernel, as a GPU's are sent, and counts the launches by rule."""

    def __init__(self, device):
        from ipu_core.numerics import triton_rounding

        assert native.kernels(), "The C++ kernels are what these tests compare with."
        self.device, self.launches = torch.device(device), collections.Counter()
        self.module, self.function = triton_rounding, triton_rounding.round_tiles

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)

    def launch(self, grid, *arguments, **options):
        self.launches[arguments[-3]] += 1
        self.function[grid](*arguments, **options)

    def run(self, call):
        with pytest.MonkeyPatch.context() as patch, np.errstate(over="ignore"):
            patch.setattr(self.module, "round_tiles", self)
            patch.setattr(triton_choice, "DEVICE_TYPE", self.device.type)
            for module in (rounding, scaled):
                patch.setattr(module, "kernels", lambda: None)
                patch.setattr(module, "triton_rounder", lambda *case: _choose(*case) or pytest.fail("No kernel."))
            return call()

    def forget_checks(self):
        _choose.cache_clear()

    def twin(self, view, buffer):
        """A copy on the device, with the same gaps."""
        there = buffer.to(self.device, copy=True)
        return there.as_strided(view.shape, view.stride(), view.storage_offset()), there


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.cpu().view(torch.int32).numpy(), expected.view(torch.int32).numpy())


def hard_values(rng, format, shape):
    """From well under the format's range to beyond it, with ties and their neighbours."""
    octaves = rng.uniform(np.log2(format.least) - 3, np.log2(format.largest) + 1, shape)
    octaves -= rng.integers(30, size=shape) * (rng.random(shape) < 0.1)
    x = (2 ** np.minimum(octaves, 127.9)).astype(np.float32)
    spacing = np.maximum(2 ** (np.floor(octaves) - format.mantissa_bits), format.least)
    with np.errstate(over="ignore"):
        ties = ((np.floor(x / spacing) + rng.choice([0, 0.5, 0.5], shape)) * spacing).astype(np.float32)
    near = np.clip(ties.view(np.int32) + rng.choice([-1, 0, 0, 1], shape), 0, 0x7F7FFFFF).astype(np.int32)
    x = np.where(rng.random(shape) < 0.5, x, near.view(np.float32))
    x = np.where(rng.random(shape) < 0.05, rng.choice(SPECIAL, shape), x)
    return np.asarray(np.where(rng.random(shape) < 0.5, x, -x))


def random_keys(rng, count):
    return Keys(rng.integers(2**64, size=count, dtype=np.uint64).tolist())


def compare_copies(kernel, view, buffer, format, **settings):
    """Return the counts."""
    ours, theirs = Tally(1, 2, 3, 4, 5), Tally(1, 2, 3, 4, 5)
    expected = round_scaled(view, format, tally=theirs, **settings)
    x, memory = kernel.twin(view, buffer)
    assert_same_bits(kernel.run(lambda: round_scaled(x, format, tally=ours, **settings)), expected)
    assert_same_bits(memory, buffer)
    assert repr(ours) == repr(theirs)
    return ours


def compare_on_hard_slices(kernel, rng, format, scaling, stochastic):
    x = hard_values(rng, format, (4, 10, 75))
    if format.block or scaling != "none":  # The first slice keeps its ties, and the next has scales of all sizes.
        x[0] = np.clip(x[0], -format.largest, format.largest)
        x[0, :, ::16] = format.largest
        x[1] = x[1] / format.largest * 2 ** rng.uniform(-150, rng.choice([-100, 0, 125]), (10, 1))
    x[1, 0] = 0
    x[2, :3, 40] = NOT_FINITE[:3].view(np.float32)
    x[3, :7, 70] = NOT_FINITE.view(np.float32)
    keys = random_keys(rng, 4) if stochastic else None
    return compare_copies(kernel, *in_random_layout(rng, x), format, scaling=scaling, keys=keys, site=7, slices=4)
