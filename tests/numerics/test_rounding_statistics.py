"""Every path gives the same bits, so these use the fastest. Bounds are in standard errors."""

import numpy as np
import pytest
import torch
from half_reference import GRID
from kernel_fixtures import threads

from ipu_core.numerics import Keys, fold, round_half_


@pytest.fixture(autouse=True)
def one_thread():
    with threads(1):
        yield


def coin_flips(size, key, site):
    """Round a midpoint many times over, giving -1 for down and 1 for up."""
    return (round_half_(torch.full([size], 2049.0), Keys([key]), site) - 2049).double().numpy()


def correlations(a, b):
    """Correlate at every circular shift, in standard errors."""
    return np.fft.irfft(np.fft.rfft(a) * np.fft.rfft(b).conj()) / np.sqrt(len(a))


@pytest.mark.parametrize(
    "value", [1 + 2**-12, 1 + 2**-23, -0.3, 2 - 2**-13, 65000.0, 2**-14 - 2**-27, 3.3e-6, -4e-8, 1e-9, 2**-38]
)
def test_stochastic_rounding_is_unbiased(value):
    size = 2**21
    magnitude = abs(float(np.float32(value)))
    above = np.searchsorted(GRID, magnitude)
    low, high = GRID[above - 1 : above + 1]
    chance = (magnitude - low) / (high - low)
    results = round_half_(torch.full([size], value), Keys([11])).numpy() * np.sign(value)
    assert ((results == low) | (results == high)).all()
    assert abs((results == high).mean() - chance) < 4.5 * np.sqrt(chance * (1 - chance) / size)


def test_small_additions_stall_under_round_to_nearest():
    total = torch.zeros(1)
    for _ in range(10_000):
        round_half_(total.add_(float(np.float16(0.0001))))
    assert total.item() == 0.25


@pytest.mark.parametrize("varied", ["key", "site"])
def test_small_additions_add_up_under_stochastic_rounding(varied):
    lanes, step = 2048, float(np.float16(0.0001))
    totals = torch.zeros(lanes)
    for i in range(10_000):
        round_half_(totals.add_(step), Keys([i if varied == "key" else 0]), i if varied == "site" else 0)
    # Each addition adds a variance of rest * (gap - rest), where rest is the step's remainder by the gap.
    gaps = np.spacing((np.arange(10_000) * step).astype(np.float16)).astype(np.float64)
    deviation = np.sqrt((step % gaps * (gaps - step % gaps)).sum())
    assert deviation == pytest.approx(0.015, abs=0.0005)
    assert abs(totals.mean().item() - 10_000 * step) < 4.5 * deviation / np.sqrt(lanes)
    assert abs(totals.std().item() - deviation) < 4.5 * deviation / np.sqrt(2 * lanes)


@pytest.mark.parametrize("key", [0, 1, fold(2, 3)])
def test_streams_are_uncorrelated_at_every_shift(key):
    # Of 2**18 normal deviates, the largest passes 6 once in 2,000 trials.
    flips = coin_flips(2**18, key, 0)
    assert np.abs(correlations(flips, flips)[1 : 2**17]).max() < 6
    for other in (coin_flips(2**18, key, 1), coin_flips(2**18, key + 1, 0)):
        assert np.abs(correlations(flips, other)).max() < 6


def test_elements_are_independent_over_sites():
    sites = 4096
    flips = np.stack([coin_flips(256, 5, site) for site in range(sites)])
    assert np.abs(flips.mean(axis=0)).max() < 5 / np.sqrt(sites)
    assert np.abs(flips.T @ flips / sites - np.eye(256)).max() < 5.5 / np.sqrt(sites)
