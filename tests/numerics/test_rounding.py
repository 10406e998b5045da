import copy
import pickle

import half_reference as reference
import numpy as np
import pytest
import torch
from half_reference import GRID, assert_same_bits, counts_of
from kernel_fixtures import in_random_layout, keys_for, on_every_path, threads

from ipu_core.numerics import Keys, Tally, available_paths, fold, native, round_half_, use_path


def edge_values():
    """Every half, every midpoint, the float32 neighbours of both, and the values beyond the range."""
    points = np.concatenate([GRID, (GRID[1:] + GRID[:-1]) / 2]).astype(np.float32)
    points = np.stack([np.nextafter(points, np.float32(-1)), points, np.nextafter(points, np.float32(1e9))], 1)
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(np.float32)
    beyond = np.array([1e-40, 1e-30, 1e5, np.finfo(np.float32).max, np.inf, np.nan], np.float32)
    values = np.concatenate([points.ravel(), beyond, odd_nans])
    return np.concatenate([values, -values])


def rounded_with_counts(x, keys, site):
    tally = Tally()
    assert round_half_(x, keys, site, tally) is x
    return x, counts_of(tally)


@pytest.mark.parametrize("key", [None, 2**64 - 3])
@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("flush_denormals", [False, True])
def test_edge_values_match_numpy(key, shuffled, flush_denormals):
    values = np.random.default_rng(0).permutation(edge_values()) if shuffled else edge_values()
    expected, saturated = reference.round_half(values, key, 7)
    torch.set_flush_denormal(flush_denormals)
    try:
        tallied = on_every_path(lambda: rounded_with_counts(torch.tensor(values), keys_for(key), 7))
        untallied = on_every_path(lambda: round_half_(torch.tensor(values), keys_for(key), 7))
    finally:
        torch.set_flush_denormal(False)
    for (result, counts), bare_result in zip(tallied, untallied):
        assert_same_bits(result, expected)
        assert_same_bits(bare_result, expected)
        assert counts == reference.counts(expected, saturated, values != 0)


def test_halves_never_move():
    values = np.concatenate([GRID[:-1], -GRID[:-1]]).astype(np.float32)
    for key in range(4):
        for result in on_every_path(lambda key=key: round_half_(torch.tensor(values), Keys([key]))):
            assert_same_bits(result, values)


def test_overflow_saturates():
    x, counts = rounded_with_counts(torch.tensor([65519.0, 65520.0, -np.inf, 8188.0, 8192.0, 1e-9]), None, 0)
    assert x.tolist() == [65504, 65504, -65504, 8188, 8192, 0]
    assert counts == (6, 2, 1, 4, 0)


@pytest.mark.parametrize("key_per_slice", [False, True])
def test_bits_follow_the_logical_index_in_any_layout(key_per_slice):
    rng = np.random.default_rng(1)
    shapes = [(1,), (5000,), (3, 1500), (1100, 3), (4, 16, 9, 9), (4, 3, 2, 17, 17), (2, 600, 5), (40, 1, 33)]
    shapes += [tuple(rng.integers(1, 14, rng.integers(1, 5))) for _ in range(24)]
    for shape in shapes * 2:
        values = (rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 6)).astype(np.float32)
        slices = values if key_per_slice else values[None]
        keys = [fold(9, i) for i in range(len(slices))]
        results, saturated = zip(*(reference.round_half(part, key, 3) for part, key in zip(slices, keys)))
        expected = np.reshape(results, shape)
        for path in available_paths():
            x, buffer = in_random_layout(rng, values)
            with use_path(path), threads(1):
                _, counts = rounded_with_counts(x, Keys(keys), 3)
            assert_same_bits(x, expected)
            assert counts == reference.counts(expected, np.array(saturated), values != 0)
            assert (buffer == 0.1).sum() == buffer.numel() - x.numel(), "the gaps were touched"


def test_scalars_empty_tensors_and_interleaved_strides():
    values = np.float32([[0.1, 0.2], [0.3, 0.4], [0.6, 0.7]])
    for path in available_paths():
        with use_path(path):
            scalar = round_half_(torch.tensor(0.1), Keys([1]), -2)
            _, counts = rounded_with_counts(torch.zeros(2, 0), Keys([1, 2]), 0)
            woven = round_half_(torch.zeros(8).as_strided((3, 2), (2, 3)).copy_(torch.tensor(values)), Keys([1]))
        assert_same_bits(scalar, np.asarray(reference.round_half(np.array(0.1, np.float32), 1, -2)[0]))
        assert counts == (0, 0, 0, 0, 0)
        assert_same_bits(woven, reference.round_half(values, 1)[0])


@pytest.mark.parametrize("count", [2, 3])
def test_threads_change_nothing(count):
    assert (native.torch_openmp() is not None) == torch.backends.openmp.is_available()
    rng = np.random.default_rng(2)
    values = (rng.standard_normal((5, 17, 33, 35)) * 10.0 ** rng.integers(-9, 6, 35)).astype(np.float32)
    expected, saturated = reference.round_half(values, 4, 5)
    for path in available_paths():
        x, _ = in_random_layout(rng, values)
        with use_path(path), threads(count):
            _, counts = rounded_with_counts(x, Keys([4]), 5)
        assert_same_bits(x, expected)
        assert counts == reference.counts(expected, saturated, values != 0)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="its meta device has no bit shifts")
def test_other_devices_use_torch_operations_without_reading_values():
    assert round_half_(torch.empty(2, 3, device="meta"), Keys([1, 2]), 0, Tally()).is_meta


def test_parameters_can_be_rounded():
    for weight in on_every_path(lambda: round_half_(torch.nn.Parameter(torch.tensor(0.1)))):
        assert weight.item() == float(np.float16(0.1))


@pytest.mark.parametrize("path", available_paths())
def test_bad_input_is_refused(path):
    with use_path(path):
        with pytest.raises(TypeError, match="float32"):
            round_half_(torch.zeros(3, dtype=torch.float16))
        for x in (torch.zeros(3, 2), torch.zeros(())):
            with pytest.raises(ValueError, match="2 keys"):
                round_half_(x, Keys([1, 2]))
        for x in (torch.zeros(3).expand(2, 3), torch.zeros(20).as_strided((3, 3), (2, 4))):
            with pytest.raises(ValueError, match="share memory"):
                round_half_(x)


def test_tally_accumulates_across_paths_and_resets():
    tally = Tally()
    calls = len(on_every_path(lambda: round_half_(torch.tensor([1e9, np.nan, 1.0]), tally=tally)))
    duplicate = copy.deepcopy(tally)
    round_half_(torch.ones(1), tally=duplicate)
    tally.nan += 10
    assert counts_of(tally) == (3 * calls, calls, 0, calls, calls + 10)
    assert counts_of(duplicate) == (3 * calls + 1, calls, 0, calls, calls)
    tally.reset()
    assert counts_of(tally) == (0, 0, 0, 0, 0)


def test_keys_are_immutable_values():
    keys = Keys([1, 2**64 - 1])
    assert pickle.loads(pickle.dumps(keys)) == keys
    assert copy.copy(keys).address != keys.address
    with pytest.raises(AttributeError):
        keys.values = (3,)
    for values in ([], [-1], [2**64]):
        with pytest.raises(ValueError, match="Keys"):
            Keys(values)


def test_fold_separates_nearby_counters():
    assert fold(0, 0) == 0xE220A8397B1DCDAF  # the first output of SplitMix64 seeded with 0
    assert fold(np.int64(1), np.int64(2), 3) == fold(fold(1, 2), 3)
    assert len({fold(*counters) for counters in np.ndindex(12, 12, 12, 12)}) == 12**4
