"""The Triton kernel that rounds to every format, with the bits and the counts of the C++ kernels in `ops/`.

It is written so that a GPU has no room to differ from them. Values are compared as integers, and no NaN enters float
arithmetic, where it would lose its payload. Division is `div_rn`, since `/` is approximate. Offsets have 64 bits.
"""

from __future__ import annotations

from typing import Any

from ipu_core.numerics import grids, keys

try:
    import triton.language as tl
    from triton import jit
    from triton.language import constexpr
except ImportError:  # The module still imports. `triton_choice.py` sees to it that nothing here is called.
    constexpr = int

    def jit(function: Any = None, **options: Any) -> Any:
        return function or jit


_INFINITY, _QUIET_NAN, _MAGNITUDE = constexpr(grids.INFINITY), constexpr(0x7FC00000), constexpr(0x7FFFFFFF)
_ODD_STEP, _OTHER_STEP = constexpr(keys.ODD_STEP), constexpr(keys.OTHER_STEP)
_LEAST_DIVISOR, _MOST_DIVISOR = constexpr(grids.bits_of(2.0**-90)), constexpr(grids.bits_of(2.0**126))
_LEAST_E4M3, _LARGEST_E4M3 = constexpr(grids.bits_of(2.0**-6)), constexpr(grids.bits_of(448.0))

# Otherwise Triton compiles again whenever an argument becomes 1 or a multiple of 16.
_RUN_TIME_ARGUMENTS = 20


@jit(do_not_specialize=range(_RUN_TIME_ARGUMENTS))
def round_tiles(
    source: tl.tensor,
    target: tl.tensor,
    counts: tl.tensor,
    highest: tl.tensor,
    slice_keys: tl.tensor,
    site: tl.int64,
    axes: tl.tensor,
    rank: tl.int32,
    tiles: tl.int32,
    runs: tl.int64,
    slice_stride: tl.int64,
    length: tl.int64,
    stride: tl.int64,
    dropped_bits: tl.int32,
    least_normal: tl.int32,
    large: tl.int32,
    largest: tl.int32,
    zeros_sign: tl.int32,
    anchor: tl.int32,
    error_scale: tl.int32,
    RULE: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program takes `RUNS` runs of one slice. A run is a block of `WIDTH` values, or a single value.

    `RULE` is "none", a rule of `scaled.py`, or "measure", which only raises `highest` to each slice's largest
    magnitude. Without `slice_keys` it rounds to nearest. `axes` to `stride` are a `Walk`, and the rest a `Grid`.
    Every float is given as its bit pattern.
    """
    slice_number, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    run = tile.to(tl.int64) * RUNS + tl.arange(0, RUNS)
    offset, index, column = _locate(run, axes, rank)
    within = tl.arange(0, WIDTH).to(tl.int64)[None, :]
    offset = slice_number.to(tl.int64) * slice_stride + offset[:, None] + within * stride
    inside = (run < runs)[:, None]
    if WIDTH > 1:
        inside = inside & (column[:, None] + within < length)
    bits = tl.load(source.to(tl.pointer_type(tl.int32)) + offset, mask=inside, other=0)  # Zeros count as nothing.
    magnitude = bits & _MAGNITUDE

    if RULE == "measure":
        tl.atomic_max(highest + slice_number, tl.max(magnitude), sem="relaxed")
    else:
        finite = tl.minimum(magnitude, _INFINITY)
        if RULE != "none":
            of_tensor = tl.load(highest + slice_number)
            of_run = tl.max(magnitude, 1, keep_dims=True) if WIDTH > 1 else of_tensor
            inverse, scale = _scales(of_run, of_tensor, largest, RULE)
            finite = (finite.to(tl.float32, bitcast=True) * inverse).to(tl.int32, bitcast=True)

        random = None
        if slice_keys is not None:
            random = _random_bits(tl.load(slice_keys + slice_number), site, index[:, None] + within)
        rounded = _round(finite, random, dropped_bits, least_normal, anchor, error_scale)
        result = tl.minimum(rounded, largest) | (bits ^ magnitude) & tl.where(rounded == 0, zeros_sign, -1)

        if RULE == "none":
            nan = magnitude > _INFINITY
            result = tl.where(nan, bits, result)
            _count(counts + 3, nan)
            rounded = tl.where(nan, 1, rounded)  # Neither saturated, flushed nor large.
        else:
            result = (result.to(tl.float32, bitcast=True) * scale).to(tl.int32, bitcast=True)
            result = tl.where(tl.maximum(of_run, of_tensor) > _INFINITY, _QUIET_NAN, result)
        tl.store(target.to(tl.pointer_type(tl.int32)) + offset, result, mask=inside)
        _count(counts, rounded > largest)
        _count(counts + 1, (rounded == 0) & (finite != 0))
        _count(counts + 2, rounded > large)


@jit
def _locate(run: tl.tensor, axes: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where each run starts: in memory, in row-major order, and in its row. `axes` holds the fields of each `Axis`."""
    offset, index, column = run * 0, run * 0, run * 0
    for _ in range(rank - 1):
        size = tl.load(axes)
        rest = run // size
        place = run - rest * size
        offset += place * tl.load(axes + 1)
        index += place * tl.load(axes + 2)
        column += place * tl.load(axes + 3)
        run = rest
        axes += 4
    # The outermost axis needs no division, and most tensors have no other.
    return offset + run * tl.load(axes + 1), index + run * tl.load(axes + 2), column + run * tl.load(axes + 3)


@jit
def _random_bits(key: tl.tensor, site: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The top 24 bits of the hash in `keys.py`. All is unsigned, so that a shift brings in zeros."""
    seed = (key.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15 + site.to(tl.int64).to(tl.uint64)
    seed = (seed ^ (seed >> 30)) * 0xBF58476D1CE4E5B9
    seed = (seed ^ (seed >> 27)) * 0x94D049BB133111EB
    seed ^= seed >> 31
    odd = index.to(tl.uint32) * _ODD_STEP + (seed.to(tl.uint32) | 1)
    other = index.to(tl.uint32) * _OTHER_STEP + (seed >> 32).to(tl.uint32)
    return (((other ^ (odd >> 16)) * odd) >> 8).to(tl.int32)


@jit
def _round(
    magnitude: tl.tensor,
    random: tl.tensor | None,
    dropped_bits: tl.tensor,
    least_normal: tl.tensor,
    anchor: tl.tensor,
    error_scale: tl.tensor,
) -> tl.tensor:
    """`round_normal` and `round_subnormal` of `ops/round_vectors.h`, for magnitudes up to infinity."""
    dropped = (1 << dropped_bits) - 1
    base = anchor.to(tl.float32, bitcast=True)
    small = tl.minimum(magnitude, least_normal).to(tl.float32, bitcast=True)  # So that its error fits an integer.
    shifted = small + base
    if random is None:
        nudge = ((magnitude >> dropped_bits) & (dropped & 1)) + (dropped >> 1)
    else:
        nudge = random >> (24 - dropped_bits)
        error = ((small - (shifted - base)) * error_scale.to(tl.float32, bitcast=True)).to(tl.int32)
        shifted = (shifted.to(tl.int32, bitcast=True) + ((error + random) >> 24)).to(tl.float32, bitcast=True)
    subnormal = (shifted - base).to(tl.int32, bitcast=True)
    return tl.where(magnitude < least_normal, subnormal, (magnitude + nudge) & ~dropped)


@jit
def _scales(
    of_run: tl.tensor, of_tensor: tl.tensor, largest: tl.tensor, RULE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`choose_scales` of `ops/scaled_kernel.h`: the inverses and the scales, from the largest magnitudes."""
    amax = tl.minimum(tl.maximum(of_tensor, _LEAST_DIVISOR), _MOST_DIVISOR).to(tl.float32, bitcast=True)
    finite = tl.minimum(tl.maximum(of_run, 0), _INFINITY)
    if RULE == "nvfp4":
        outer = tl.div_rn(amax, 448.0 * 6)
        wanted = tl.div_rn(tl.div_rn(finite.to(tl.float32, bitcast=True), 6.0), outer).to(tl.int32, bitcast=True)
        wanted = tl.minimum(tl.maximum(wanted, _LEAST_E4M3), _LARGEST_E4M3)
        inner = ((wanted + ((wanted >> 20) & 1) + 0x7FFFF) & ~0xFFFFF).to(tl.float32, bitcast=True)
        inverse, scale = tl.div_rn(tl.div_rn(1.0, outer), inner), outer * inner
    elif RULE == "exact":
        inverse = tl.div_rn(largest.to(tl.float32, bitcast=True), amax)
        scale = tl.div_rn(1.0, inverse)
    else:
        tl.static_assert(RULE == "floor" or (RULE == "rceil" or RULE == "power_of_two"), "Unknown rule for a scale.")
        exponent = (finite >> 23) - (largest >> 23) if RULE == "floor" else (finite - largest + 0x7FFFFF) >> 23
        if RULE == "power_of_two":
            exponent = tl.minimum(tl.maximum(exponent, -32), 31)
        else:
            exponent = tl.minimum(tl.maximum(exponent, -127), 254 - (largest >> 23))
        exponent = tl.where(of_run == 0, 0, exponent)
        inverse = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
        scale = tl.maximum((127 + exponent) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return inverse, scale


@jit
def _count(counter: tl.tensor, mask: tl.tensor) -> None:
    count = tl.sum(mask.to(tl.int32))
    tl.atomic_add(counter, count.to(tl.int64), mask=count != 0, sem="relaxed")
