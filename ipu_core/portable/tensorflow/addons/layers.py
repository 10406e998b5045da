"""Graphcore's Keras layers. On an IPU they are faster forms of the stock ones, so here they are the stock ones."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ...absent import absent_from

__all__ = ["GRU", "LSTM", "Dropout", "Embedding", "PopnnLSTM", "RecomputationCheckpoint"]
__getattr__ = absent_from("ipu_tensorflow_addons.keras.layers", "docs/tensorflow.md")

_stock: Any = tf.keras.layers
# These only tune Poplar's planning.
_HARDWARE = ("available_memory_proportion_bwd", "available_memory_proportion_fwd", "options", "options_bwd")


class Embedding(_stock.Embedding):
    def __init__(self, input_dim: int, *args: Any, serialization_factor: int = 1, **kwargs: Any) -> None:
        if serialization_factor < 1 or input_dim % serialization_factor:
            raise ValueError(f"serialization_factor={serialization_factor} must divide the {input_dim} rows.")
        super().__init__(input_dim, *args, **kwargs)


class Dropout(_stock.Dropout):
    pass


class LSTM(_stock.LSTM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **_stock_arguments(kwargs))
        self._could_use_gpu_kernel = False  # cuDNN's is one operation, inside which nothing could be rounded.


class GRU(_stock.GRU):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **_stock_arguments(kwargs))
        self._could_use_gpu_kernel = False


class PopnnLSTM(LSTM):
    """With `return_state` it gives the whole sequence too, unless told otherwise."""

    def __init__(self, units: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(units, *args, **{"return_sequences": kwargs.get("return_state", False), **kwargs})


class RecomputationCheckpoint(_stock.Layer):
    """Marks values that an IPU keeps instead of recomputing. An identity, of a tensor or a list of them."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True

    def call(self, inputs: Any) -> Any:
        return tf.nest.map_structure(tf.identity, inputs)


def _stock_arguments(given: dict[str, Any]) -> dict[str, Any]:
    if tf.as_dtype(given.get("partials_dtype", tf.float32)) != tf.float32:
        raise NotImplementedError("A recurrent layer's partials_dtype is emulated only as float32.")
    return {name: value for name, value in given.items() if name not in (*_HARDWARE, "partials_dtype")}
