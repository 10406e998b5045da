"""Finds and calls custom ops on the host: Python functions, and C++ ones built against `ops/custom_op.h`."""

from __future__ import annotations

import array
import ctypes
import functools
import logging
import os
import sys
from ctypes import POINTER, c_char_p, c_float, c_int, c_int64, c_void_p
from typing import Any, Callable, Mapping, Sequence

import torch

_logger = logging.getLogger(__name__)

# These and the structures below mirror custom_op.h.
_ABI = 1
_ERROR_BYTES = 512
_DTYPE_NAMES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
_DTYPES = {getattr(torch, name): code for code, name in enumerate(_DTYPE_NAMES)}
_FLOATS, _INTS, _STRINGS = range(3)
_ATTRIBUTE_KINDS: dict[int, tuple[Any, Callable[[Any], Any]]] = {
    _FLOATS: (c_float, float.fromhex),
    _INTS: (c_int64, int),
    _STRINGS: (c_char_p, str.encode),
}
_Kernel = ctypes.CFUNCTYPE(c_int, c_void_p)


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("values", c_void_p),
        *((name, c_int64) for name in ("kind", "is_list", "count")),
    )


class _Entry(ctypes.Structure):
    _fields_ = (
        ("abi", c_int64),
        ("next", c_void_p),
        ("domain", c_char_p),
        ("name", c_char_p),
        ("version", c_int64),
        ("forward", _Kernel),
        ("backward", _Kernel),
    )


class HostOp:
    """A custom op. A Python one has a `function` to call or trace; a C++ one has `forward` and `backward`."""

    def __init__(
        self,
        domain: str,
        name: str,
        version: int,
        function: Callable[..., Any] | None = None,
        entry: _Entry | None = None,
    ) -> None:
        self.domain, self.name, self.version, self.function = domain, name, version, function
        self._forward = entry and entry.forward
        self._backward = entry and entry.backward
        self.has_gradient = function is not None or bool(self._backward)

    def __str__(self) -> str:
        return f"{self.domain}::{self.name} (version {self.version})"

    def forward(
        self,
        inputs: Sequence[torch.Tensor],
        outputs_like: Sequence[tuple[Sequence[int], torch.dtype]],
        attributes: Mapping[str, Any],
    ) -> list[torch.Tensor]:
        """Return new tensors of the given shapes and dtypes, on the inputs' device."""
        outputs = [torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in outputs_like]
        self._call(self._forward, attributes, [_on_host(x) for x in inputs], outputs, [], [])
        return [y.to(inputs[0].device) for y in outputs] if inputs and not inputs[0].is_cpu else outputs

    def backward(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        output_grads: Sequence[torch.Tensor | None],
        attributes: Mapping[str, Any],
    ) -> list[torch.Tensor | None]:
        """Return each input's gradient, or None if it is not floating. In `output_grads`, None is zeros."""
        if not self.has_gradient:
            raise RuntimeError(f"The custom op {self} has no gradient. Give IPU_HOST_OP a backward function.")
        if len(output_grads) != len(outputs):
            raise ValueError(f"{self} has {len(outputs)} output(s) but got {len(output_grads)} gradient(s).")
        grads = [_output_grad(y, grad) for y, grad in zip(outputs, output_grads)]
        results = [_zero_grad(x) for x in inputs]
        tensors = [_on_host(x) for x in inputs], [_on_host(y) for y in outputs]
        self._call(self._backward, attributes, *tensors, grads, results)
        return [grad if grad is None or x.is_cpu else grad.to(x.device) for x, grad in zip(inputs, results)]

    def _call(
        self, kernel: Any, attributes: Mapping[str, Any], *groups: Sequence[torch.Tensor | None]
    ) -> None:
        if self.function is not None:
            raise TypeError(f"{self} is a Python op: call its `function`, and let autograd differentiate it.")
        # Every field of an IpuCall and an IpuTensor is 8 bytes, and arrays fill faster than structures.
        call = array.array("Q", [len(groups[0]), len(groups[1]), len(attributes)])
        pointed_at: list[object] = []
        for group in groups:
            tensors = array.array("Q")
            for x in group:
                shape, fields = (
                    _layout(torch.Size([0]), torch.bool) if x is None else _layout(x.shape, x.dtype)
                )
                tensors.extend((0 if x is None else x.data_ptr(), *fields))
                pointed_at.append(shape)
            call.append(tensors.buffer_info()[0] if group else 0)
            pointed_at.append(tensors)
        packed = _pack_attributes(*map(_freeze, attributes, attributes.values()))
        error = (ctypes.c_char * _ERROR_BYTES)()
        call.extend((ctypes.addressof(packed), ctypes.addressof(error)))
        if kernel(call.buffer_info()[0]):
            raise RuntimeError(f"The custom op {self} failed: {error.value.decode(errors='replace')}")


_python_ops: dict[tuple[str, str, int], HostOp] = {}
_library_ops: dict[tuple[str, str, int], tuple[HostOp, str]] = {}
_searched_paths: set[str] = set()
_read_entries: set[int] = set()


def register(name: str, domain: str, version: int, function: Callable[..., Any]) -> None:
    """Define an op as `function(*inputs, **attributes)`, in torch operations.

    It replaces an earlier Python op with the same identity, and is preferred to a C++ one.
    """
    if not (isinstance(name, str) and isinstance(domain, str) and isinstance(version, int)):
        raise TypeError(f"Expected a name, a domain and an integer version; got {(name, domain, version)}.")
    if not callable(function):
        raise TypeError(f"The function of the custom op {name} must be callable, not {function!r}.")
    _python_ops[domain, name, version] = HostOp(domain, name, version, function)


def find(domain: str, name: str, version: int) -> HostOp:
    """Return an op that was registered from Python, or that a loaded library defines."""
    identity = (domain, name, version)
    if identity in _python_ops:
        return _python_ops[identity]
    for path in (*sorted(torch.ops.loaded_libraries), *_process_libraries()):
        if path not in _searched_paths:
            _read_library(path)
            _searched_paths.add(path)
    if identity in _library_ops:
        return _library_ops[identity][0]
    known = {str(op) for op in (*_python_ops.values(), *(op for op, _ in _library_ops.values()))}
    raise LookupError(
        f"No custom op {HostOp(*identity)} is known on the host. "
        f"Known: {', '.join(sorted(known)) or 'none'}. "
        "To supply it, either build a C++ version against ops/custom_op.h and load it with "
        "torch.ops.load_library(path), or pass a Python function to "
        "ipu_core.portable.host_ops.register(name, domain, version, function). "
        "An op built for PopART runs only on real IPUs. See docs/custom-ops.md."
    )


def _process_libraries() -> list[str]:
    """List the libraries in this process, which includes those loaded by ctypes, on Linux and macOS."""
    if sys.platform == "darwin":
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = c_char_p
        return [os.fsdecode(system._dyld_get_image_name(i)) for i in range(system._dyld_image_count())]
    if not os.path.exists("/proc/self/maps"):
        return []
    with open("/proc/self/maps", "rb") as maps:
        regions = [line.rstrip(b"\n").split(maxsplit=5) for line in maps if b" r-xp " in line]
    return [os.fsdecode(region[5]) for region in regions if len(region) == 6 and region[5].startswith(b"/")]


def _read_library(path: str) -> None:
    try:
        list_ops = ctypes.CDLL(path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY).ipu_host_ops
    except (OSError, AttributeError):
        return  # most libraries have no ops of ours
    list_ops.restype = c_void_p
    address = list_ops()
    while address and address not in _read_entries:  # a library can be reached by several paths
        entry = ctypes.cast(address, POINTER(_Entry)).contents
        if entry.abi != _ABI:
            _logger.warning("Skipping %s, which was built against another custom_op.h. Rebuild it.", path)
            return
        identity = (entry.domain.decode(), entry.name.decode(), entry.version)
        op = HostOp(*identity, entry=entry)
        first, first_path = _library_ops.setdefault(identity, (op, path))
        if first is not op:
            _logger.warning("%s is defined twice. Using the one in %s, not in %s.", op, first_path, path)
        _read_entries.add(address)
        address = entry.next


def _on_host(x: torch.Tensor) -> torch.Tensor:
    x = (x if x.is_cpu else x.cpu()).resolve_neg().contiguous()
    if not x.data_ptr() and x.numel():
        raise TypeError(f"A C++ custom op needs real data, and this {type(x).__name__} has none.")
    return x


def _zero_grad(x: torch.Tensor) -> torch.Tensor | None:
    return torch.zeros(x.shape, dtype=x.dtype, device="cpu") if x.is_floating_point() else None


def _output_grad(output: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor | None:
    if grad is None or not output.is_floating_point():
        return _zero_grad(output)
    if grad.shape != output.shape:
        raise ValueError(f"An output has shape {list(output.shape)}, but its gradient {list(grad.shape)}.")
    return _on_host(grad if grad.dtype is output.dtype else grad.to(output.dtype))


@functools.lru_cache(maxsize=1024)
def _layout(shape: torch.Size, dtype: torch.dtype) -> tuple[object, tuple[int, ...]]:
    """Return the array of a shape, and the fields of an IpuTensor after `data`, which point into it."""
    if dtype not in _DTYPES:
        raise TypeError(f"A C++ custom op cannot take {dtype}. Use one of: {', '.join(_DTYPE_NAMES)}.")
    sizes = (c_int64 * len(shape))(*shape)
    return sizes, (ctypes.addressof(sizes), len(shape), shape.numel(), _DTYPES[dtype])


def _freeze(name: str, value: Any) -> tuple[str, int, bool, tuple[Any, ...]]:
    """Check an attribute and return it as (name, kind, is_list, values), which can key a cache."""
    is_list = isinstance(value, (list, tuple))
    values = tuple(value) if is_list else (value,)
    if isinstance(name, str) and "\0" not in name:
        if all(isinstance(item, int) and -(2**63) <= item < 2**63 for item in values):
            return name, _INTS, is_list, values
        if all(isinstance(item, float) for item in values):
            return name, _FLOATS, is_list, tuple(map(float.hex, values))  # 0.0 and -0.0 are equal as keys
        if all(isinstance(item, str) and "\0" not in item for item in values):
            return name, _STRINGS, is_list, values
    raise ValueError(
        f"The attribute {name!r}={value!r} must be named by a string, and be a float, a 64-bit int, "
        "a string without NUL, or a list of one of those."
    )


@functools.lru_cache(maxsize=1024)
def _pack_attributes(*attributes: tuple[str, int, bool, tuple[Any, ...]]) -> ctypes.Array[_Attribute]:
    packed = (_Attribute * len(attributes))()
    for index, (name, kind, is_list, values) in enumerate(attributes):
        item_type, convert = _ATTRIBUTE_KINDS[kind]
        items = (item_type * len(values))(*map(convert, values))
        # ctypes keeps `items` alive for as long as `packed`.
        packed[index] = _Attribute(name.encode(), ctypes.cast(items, c_void_p), kind, is_list, len(values))
    return packed
