"""Rounding and half partials as graph operations. They give the bits of `ipu_core.numerics`, whose C++ they share."""

from __future__ import annotations

import functools
import logging
import math
from typing import Any, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_core.numerics import BuildError, library_path
from ipu_core.numerics.product import Product

from . import stock_rounding

_log = logging.getLogger("ipu_core.numerics")


class Mode(NamedTuple):
    key: tf.Tensor | None  # None rounds to nearest.
    site: int
    nan_on_overflow: bool


def round_half(x: tf.Tensor, mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
    """The float32 `x` on the float16 grid, and the five counts of an `IpuTally`."""
    if not _rounds_in_cpp():
        return stock_rounding.round_half(x, *mode)
    return _with_shapes(_library().ipu_round_half(x=x, **_arguments(mode)), x.shape)


def multiply(
    products: Sequence[Product], left: tf.Tensor, right: tf.Tensor, shape: Sequence[int], mode: Mode
) -> tuple[tf.Tensor, tf.Tensor]:
    """Fill a tensor of `shape` from products with half partials. Also returns the counts."""
    parts: list[Any] = [[left.shape.num_elements(), right.shape.num_elements(), math.prod(shape)]]
    for product in products:
        tables = (product.batches, product.rows, product.columns, product.terms, product.passes)
        parts += [[product.swapped, *map(len, tables)], *(table.ravel() for table in tables)]
    packed = np.concatenate(parts).astype(np.int64)
    outputs = _library().ipu_half_partials(left=left, right=right, tables=packed, **_arguments(mode))
    flat, counts = _with_shapes(outputs, [math.prod(shape)])
    return tf.reshape(flat, shape), counts


def _arguments(mode: Mode) -> dict[str, Any]:
    stochastic = mode.key is not None
    return dict(
        key=mode.key if stochastic else 0, site=mode.site, stochastic=stochastic, nan_on_overflow=mode.nan_on_overflow
    )


def _with_shapes(outputs: Sequence[tf.Tensor], shape: Any) -> tuple[tf.Tensor, tf.Tensor]:
    # As an operation, for the graph optimiser, which does not see `set_shape`.
    return tf.ensure_shape(outputs[0], shape), tf.ensure_shape(outputs[1], [5])


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    version = f"-DIPU_TENSORFLOW_VERSION={tf.__version__}"  # So that an upgrade in place builds anew.
    path = library_path("tensorflow_ops", [version, *tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()])
    return tf.load_op_library(str(path))


@functools.lru_cache(maxsize=None)
def _rounds_in_cpp() -> bool:
    if tf.config.get_visible_devices("GPU"):
        return False
    try:
        _library()
    except (BuildError, tf.errors.NotFoundError) as error:
        _log.warning(
            "The C++ float16 kernels are unavailable, so TensorFlow operations will stand in. "
            "The results are the same, but many times slower. Cause: %s",
            error,
        )
        return False
    return True
