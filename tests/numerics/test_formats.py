"""`quantize` and the scaled kernel, against ml_dtypes, gfloat and torchao."""

import numpy as np
import pytest
import torch
from kernel_fixtures import in_random_layout, on_every_path, threads

from ipu_core.formats import FLOAT16, FORMATS, format_named
from ipu_core.numerics import Keys, Tally, quantize, round_, round_scaled

NAMED = [name for name, each in FORMATS.items() if not each.block and name != "float32"]
SCALARS = [*NAMED, "e2m1", "e3m4", "e4m3", "e6m9", "e7m2", "e8m1", "e8m10"]
WIDE = ["e2m23", "e5m22", "e7m23", "e8m22", "e8m23"]
BLOCKS = [name for name, each in FORMATS.items() if each.block]


def same_bits(actual, expected):
    actual, expected = (np.where(np.isnan(x), np.float32("nan"), x) for x in map(np.asarray, (actual, expected)))
    np.testing.assert_array_equal(actual.view(np.int32), expected.astype(np.float32).view(np.int32))


def gfloat_format(name):
    """From the name alone, so that our own table is checked too."""
    gfloat = pytest.importorskip("gfloat")
    formats = pytest.importorskip("gfloat.formats")
    ready = {"float16": "binary16", "bfloat16": "bfloat16", "float8_e4m3fn": "ocp_e4m3", "float8_e5m2": "ocp_e5m2"}
    ready.update(float6_e2m3fn="ocp_e2m3", float6_e3m2fn="ocp_e3m2", float4_e2m1fn="ocp_e2m1")
    if name in ready:
        return getattr(formats, f"format_info_{ready[name]}")
    exponent, mantissa = map(int, name.replace("float8_", "").replace("fnuz", "")[1:].split("m"))
    unsigned_zero = name.endswith("fnuz")
    return gfloat.FormatInfo(
        name,
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=2 ** (exponent - 1) - (not unsigned_zero),
        is_signed=True,
        domain=gfloat.Domain.Finite if unsigned_zero else gfloat.Domain.Extended,
        has_nz=not unsigned_zero,
        num_high_nans=0 if unsigned_zero else 2**mantissa - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


def values_midpoints_and_neighbours(values):
    values = np.unique(np.abs(values[np.isfinite(values)]).astype(np.float64))
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32("inf"))])
    return np.concatenate([points, -points])


def any_floats(count):
    return np.random.default_rng(0).integers(0, 2**32, count, dtype=np.uint32).view(np.float32)


def spread(*shape, octaves=12):
    return torch.randn(shape) * 2.0 ** torch.randint(-octaves, octaves, (*shape[:-1], 1))


@pytest.mark.parametrize("name", NAMED)
def test_a_named_format_equals_ml_dtypes(name):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    info = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):
        codes = np.arange(2**info.bits).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)
    x = np.concatenate([values_midpoints_and_neighbours(codes), np.float32([3.4e38, np.inf, -np.inf])])
    expected = np.clip(x, -float(info.max), float(info.max)).astype(dtype).astype(np.float32)
    for result in on_every_path(lambda: quantize(torch.from_numpy(x), name)):
        same_bits(result, expected)


@pytest.mark.parametrize("name", SCALARS + WIDE)
def test_a_scalar_format_equals_gfloat(name):
    info, gfloat = gfloat_format(name), pytest.importorskip("gfloat")
    codes = np.arange(2 ** (info.k - 1)) if name in SCALARS else np.arange(5000)
    with np.errstate(all="ignore"):
        x = np.concatenate([values_midpoints_and_neighbours(gfloat.decode_ndarray(info, codes)), any_floats(20000)])
        expected = gfloat.round_ndarray(info, x.astype(np.float64), sat=True)
    for result in on_every_path(lambda: quantize(torch.from_numpy(x), name)):
        same_bits(result, expected)


@pytest.mark.parametrize(
    ("name", "oracle"), [("mxfp8", "mxfp8_e4m3"), ("mxfp6", "mxfp6_e2m3"), ("mxfp4", "mxfp4_e2m1")]
)
def test_an_mx_format_equals_gfloat(name, oracle):
    gfloat = pytest.importorskip("gfloat")
    info = getattr(pytest.importorskip("gfloat.formats"), f"format_info_{oracle}")
    x = torch.cat([spread(40, 32, octaves=120), torch.zeros(1, 32), torch.randn(3, 32) * 1e-39])
    expected = [gfloat.quantize_block(info, row.double().numpy(), gfloat.compute_scale_amax) for row in x]
    for result in on_every_path(lambda: quantize(x, name)):
        np.testing.assert_array_equal(result, np.stack(expected))


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_format_equals_torchao(name):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = spread(200, 128, octaves=8)
    x[:50] = quantize(x[:50], "e8m4")  # Many ties.
    if name == "nvfp4":
        theirs = nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=nv.per_tensor_amax_to_scale(x.abs().max()))
    else:
        element = {"8": torch.float8_e4m3fn, "6": "fp6_e2m3", "4": torch.float4_e2m1fn_x2}[name[4]]
        theirs = mx.MXTensor.to_mx(x, element, 32, mx.ScaleCalculationMode("rceil" if "rceil" in name else "floor"))
    for result in on_every_path(lambda: quantize(x, name)):
        assert torch.equal(result, theirs.dequantize(torch.float32))


@pytest.mark.parametrize("name", SCALARS + BLOCKS)
def test_stochastic_rounding_goes_to_a_neighbour_and_is_unbiased(name):
    chosen, draws = format_named(name), 4000
    low, high = np.log2(chosen.least) - 2, np.log2(chosen.largest)
    row = (2 ** torch.linspace(low, high, 33, dtype=torch.double)[:32]).float() * torch.tensor([1, -1]).repeat(16)
    row[::16] = chosen.largest  # So that no block is clipped.
    results = quantize(row.expand(draws, 32), name, stochastic=True, seed=3).double()
    lower, upper = results.amin(0), results.amax(0)
    assert ((results == lower) | (results == upper)).all()
    assert torch.equal(quantize(results, name).double(), results) or name == "nvfp4"
    gap = (row.double().abs().log2().floor().exp2() * 2.0**-chosen.mantissa_bits).clamp(min=chosen.least)
    assert (upper - lower <= gap * 1.0001).all() and (upper > lower).sum() > 20
    assert ((results.mean(0) - row).abs() <= 4.5 * gap / 2 / draws**0.5).all()
    assert not torch.equal(results.float(), quantize(row.expand(draws, 32), name, stochastic=True, seed=4))


@pytest.mark.parametrize("case", range(150))
def test_every_path_layout_and_thread_count_gives_the_same_bits_and_counts(case):
    rng = np.random.default_rng(case)
    chosen = format_named(str(rng.choice(SCALARS + WIDE + BLOCKS * 3)))
    scaling = str(rng.choice(["none", "power_of_two", "exact"])) if chosen.takes_tensor_scale else "none"
    shape = [int(rng.choice([1, 2, 3, 17, 32, 70])) for _ in range(rng.integers(2, 4))]
    shape = [3, 300, 290] if case % 15 == 0 else shape  # Enough for several threads.
    torch.manual_seed(case)
    x = spread(*shape, octaves=int(rng.choice([1, 20, 125])))
    x.view(-1)[rng.integers(x.numel(), size=3)] = float(rng.choice([0.0, -0.0, 1e-42, np.inf, np.nan]))
    slices = shape[0] if rng.random() < 0.5 else 1
    axis = int(rng.integers(slices > 1, len(shape))) if chosen.block else -1
    keys = Keys(range(slices)) if rng.random() < 0.6 else None

    def run(values):
        tally = Tally()
        return round_scaled(values, chosen, axis, scaling, keys, 5, tally, slices), repr(tally)

    (expected, counts), *others = on_every_path(lambda: run(x))
    with threads(3):
        others += [run(in_random_layout(rng, x.numpy())[0]) for _ in range(3)]
    for result, tally in others:
        same_bits(result, expected.numpy())
        assert tally == counts or x.isnan().any()
    if slices > 1:
        alone = round_scaled(x[-1], chosen, axis - (axis > 0), scaling, keys and Keys([slices - 1]), 5)
        same_bits(alone, expected[-1].numpy())


@pytest.mark.parametrize("name", BLOCKS)
def test_short_blocks_zeros_nan_and_infinity(name):
    x = spread(5, 64, octaves=2)
    x[:, 40:] = 0
    assert torch.equal(quantize(x[:, :40], name), quantize(x, name)[:, :40])
    assert not quantize(torch.zeros(2, 40), name).any()
    x[0, 0] = torch.inf
    assert quantize(x, name).isfinite().all() and quantize(x, name)[0, 0] > 1e37
    x[0, 0] = torch.nan
    assert quantize(x, name).isnan().sum() == (x.numel() if name == "nvfp4" else 32)


def test_the_counts_follow_the_format():
    x = torch.tensor([1e-4, 0.0, 60.0, 463.0, 465.0, torch.nan, 1e-44])
    for name, expected in {"float8_e4m3fn": (1, 2, 3, 1), "bfloat16": (0, 1, 0, 1)}.items():
        for times in (1, 64):
            tallies = iter([Tally() for _ in range(4)])

            def count(name=name, times=times, tallies=tallies):
                tally = next(tallies)
                round_(x.repeat(times), FORMATS[name], tally=tally)
                return tally.saturated, tally.flushed, tally.large, tally.nan

            assert set(on_every_path(count)) == {tuple(times * each for each in expected)}


def test_what_quantize_takes_and_gives():
    x = torch.randn(3, 4, requires_grad=True)
    before = x.clone()
    for given in (x, x.double(), x.bfloat16(), x.long(), x[0, 0], x[:0]):
        for name in ("e5m10", "mxfp4"):
            result = quantize(given, name)
            assert (result.dtype, result.shape, result.requires_grad) == (torch.float32, given.shape, False)
    assert torch.equal(x, before) and format_named("e5m10") is FLOAT16
    for name in ("fp8", "e9m2", "e4m0", "e4m24", None):
        with pytest.raises(ValueError, match=r"Unknown format .* mxfp4"):
            quantize(x, name)
    with pytest.raises(TypeError, match="Tensor"):
        quantize([1.0], "bfloat16")
