"""The structures of `ops/custom_op.h`, and the packing of tensors and attributes into them."""

from __future__ import annotations

import array
import ctypes
import functools
from ctypes import c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any, Mapping

import torch

ABI = 1
TENSOR_FIELDS = 5  # of 8 bytes each, starting with `data`
ErrorBuffer = ctypes.c_char * 512

_DTYPE_NAMES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
_DTYPES = {getattr(torch, name): code for code, name in enumerate(_DTYPE_NAMES)}
_FLOATS, _INTS, _STRINGS = range(3)
_Kernel = ctypes.CFUNCTYPE(c_int, c_void_p)
_CACHE_SIZE = 1024


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("values", c_void_p),
        *((name, c_int64) for name in ("kind", "is_list", "count")),
    )


class Entry(ctypes.Structure):
    """An IpuHostOp."""

    _fields_ = (
        ("abi", c_int64),
        ("next", c_void_p),
        ("domain", c_char_p),
        ("name", c_char_p),
        ("version", c_int64),
        ("forward", _Kernel),
        ("backward", _Kernel),
    )


@functools.lru_cache(maxsize=_CACHE_SIZE)
def describe_tensors(*tensors: tuple[torch.Size, torch.dtype]) -> tuple[array.array[int], object]:
    """Return IpuTensors with null data, and the shapes that they point to, which must be kept alive."""
    described = array.array("Q")
    shapes = [(c_int64 * len(shape))(*shape) for shape, _ in tensors]
    for (shape, dtype), sizes in zip(tensors, shapes):
        if dtype not in _DTYPES:
            raise TypeError(f"A C++ custom op cannot take {dtype}. Use one of: {', '.join(_DTYPE_NAMES)}.")
        described.extend((0, ctypes.addressof(sizes), len(shape), shape.numel(), _DTYPES[dtype]))
    return described, shapes


_packed_attributes: dict[str, ctypes.Array[_Attribute]] = {}


def pack_attributes(attributes: Mapping[str, Any]) -> ctypes.Array[_Attribute]:
    # Unlike the values themselves, their text can be hashed, and tells 1 from 1.0 and 0.0 from -0.0.
    text = repr(dict(attributes))
    packed = _packed_attributes.get(text)
    if packed is None:
        if len(_packed_attributes) >= _CACHE_SIZE:
            _packed_attributes.clear()
        packed = (_Attribute * len(attributes))(*map(_attribute, attributes, attributes.values()))
        _packed_attributes[text] = packed
    return packed


def _attribute(name: str, value: Any) -> _Attribute:
    if not _is_c_string(name):
        raise ValueError(f"An attribute's name must be a string without NUL, not {name!r}.")
    is_list = isinstance(value, (list, tuple))
    values = value if is_list else [value]
    items: ctypes.Array[Any]
    if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in values):
        kind, items = _INTS, (c_int64 * len(values))(*values)
    elif all(isinstance(item, float) for item in values):
        kind, items = _FLOATS, (c_float * len(values))(*values)
    elif all(map(_is_c_string, values)):
        kind, items = _STRINGS, (c_char_p * len(values))(*map(str.encode, values))
    else:
        raise ValueError(
            f"The attribute {name!r} must be a float, a 64-bit int, a string without NUL, "
            f"or a list of one of those; got {value!r}."
        )
    # ctypes keeps `items` alive for as long as this structure, or an array that it is copied into.
    return _Attribute(name.encode(), ctypes.cast(items, c_void_p), kind, is_list, len(values))


def _is_c_string(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value
