"""Slow NumPy versions of rounding and half partials, written from their definitions."""

import numpy as np

# Every finite half that is not negative, in order, and then the value that would follow them.
GRID = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64), 65536.0)


def fold(key, value):
    z = ((key + 1) * 0x9E3779B97F4A7C15 + value) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def uniform(shape, key, site):
    high, low = map(np.uint64, divmod(fold(key, site), 2**32))
    index = np.arange(np.prod(shape, dtype=int), dtype=np.uint64)
    odd = (index * np.uint64(0x9E3779BA) + (low | np.uint64(1))) % np.uint64(2**32)
    other = (index * np.uint64(0x6A09E667) + high) % np.uint64(2**32)
    bits = (other ^ (odd >> np.uint64(16))) * odd % np.uint64(2**32)
    return (bits >> np.uint64(8)).reshape(shape) / 2**24


def round_half(x, key=None, site=0):
    """Return the rounded values, and which of them saturated."""
    with np.errstate(over="ignore", invalid="ignore"):
        if key is None:
            rounded = np.abs(x).astype(np.float16).astype(np.float64)
        else:
            magnitude = np.abs(x).astype(np.float64)
            below = np.minimum(np.searchsorted(GRID, magnitude, side="right") - 1, len(GRID) - 2)
            share = (magnitude - GRID[below]) / (GRID[below + 1] - GRID[below])
            rounded = np.where(np.isnan(x), np.nan, GRID[below + (share >= 1 - uniform(x.shape, key, site))])
        return np.copysign(np.minimum(rounded, 65504), x).astype(np.float32), rounded > 65504


def counts(result, saturated, flushed):
    masks = (saturated, flushed & (result == 0), np.abs(result) > 8188, np.isnan(result))
    return (result.size, *(int(mask.sum()) for mask in masks))


def counts_of(tally):
    return (tally.seen, tally.saturated, tally.flushed, tally.large, tally.nan)


def assert_same_bits(tensor, expected):
    actual = tensor.numpy()
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(actual[numbers].view(np.uint32), expected[numbers].view(np.uint32))


def sum_passes(passes, shape, key, site):
    """Each pass is a list of arrays of products. Return the result and its tally's counts."""
    saturated, flushed = np.zeros(shape, bool), np.zeros(shape, bool)

    def rounded(values, key, site):
        result, overflowed = round_half(values, key, site)
        saturated[overflowed] = True
        flushed[(result == 0) & (values != 0)] = True
        return result

    total = np.zeros(shape, np.float32)
    for first in range(0, len(passes), 32):
        partial = np.zeros(shape, np.float32)
        for number, products in enumerate(passes[first : first + 32], first):
            partial = partial + sum(products, np.zeros(shape, np.float32))
            partial = rounded(partial, None if key is None else fold(key, site), number)
        total += partial
    result = rounded(total, key, site)
    return result, counts(result, saturated, flushed)


def in_sixteens(products):
    return [products[first : first + 16] for first in range(0, len(products), 16)]


def matmul(a, b, key, site):
    products = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return sum_passes(in_sixteens(products), (*a.shape[:-1], b.shape[-1]), key, site)


class Convolution:
    def __init__(self, input_shape, weight_shape, stride, padding, dilation, groups):
        self.input_shape, self.weight_shape = input_shape, weight_shape
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.kernel = weight_shape[2:]
        reach = np.multiply(dilation, np.subtract(self.kernel, 1))
        self.outputs = (np.add(input_shape[2:], np.multiply(padding, 2)) - reach - 1) // stride + 1
        self.output_shape = (input_shape[0], weight_shape[0], *self.outputs.tolist())
        self.group_inputs, self.group_outputs = weight_shape[1], weight_shape[0] // groups
        # For each output channel, the first input channel of its group.
        self.first_input = np.arange(weight_shape[0]) // self.group_outputs * self.group_inputs
        self.per_channel = (-1, *[1] * len(self.kernel))

    def pad(self, x):
        return np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in self.padding)])

    def window(self, padded, position):
        """View the inputs that one kernel position meets."""
        starts = np.multiply(position, self.dilation)
        return padded[(..., *map(slice, starts, starts + (self.outputs - 1) * self.stride + 1, self.stride))]

    def forward(self, x, weight, key, site):
        passes = []
        for position in np.ndindex(*self.kernel):
            window, taps = self.window(self.pad(x), position), weight[(..., *position)]
            channels = range(self.group_inputs)
            passes += in_sixteens(
                [window[:, self.first_input + c] * taps[:, c].reshape(self.per_channel) for c in channels]
            )
        return sum_passes(passes, self.output_shape, key, site)

    def input_grad(self, grad, weight, key, site):
        group, within = np.divmod(np.arange(self.input_shape[1]), self.group_inputs)
        unpadded = (..., *map(slice, self.padding, np.add(self.padding, self.input_shape[2:])))
        passes = []
        for position in np.ndindex(*self.kernel):
            products = []
            for c in range(self.group_outputs):
                channel = group * self.group_outputs + c
                padded = self.pad(np.zeros(self.input_shape, np.float32))
                taps = weight[(channel, within, *position)].reshape(self.per_channel)
                self.window(padded, position)[...] = grad[:, channel] * taps
                products.append(padded[unpadded])
            passes += in_sixteens(products)
        return sum_passes(passes, self.input_shape, key, site)

    def weight_grad(self, grad, x, key, site):
        padded = self.pad(x)
        channels = self.first_input[:, None] + np.arange(self.group_inputs)
        products = []
        for sample, *position in np.ndindex(len(x), *self.outputs):
            starts = np.multiply(position, self.stride)
            ends = starts + np.multiply(self.dilation, np.subtract(self.kernel, 1)) + 1
            patch = padded[sample][(..., *map(slice, starts, ends, self.dilation))][channels]
            products.append(patch * grad[(sample, slice(None), *position)].reshape(*self.per_channel, 1))
        return sum_passes(in_sixteens(products), self.weight_shape, key, site)
