"""Finds and calls custom ops on the host: Python functions, and C++ ones built against `ops/custom_op.h`."""

from __future__ import annotations

import array
import ctypes
import logging
import os
import sys
from ctypes import POINTER, c_char_p, c_void_p
from typing import Any, Callable, Mapping, Sequence

import torch

from ipu_core.portable.host_op_abi import (
    ABI,
    TENSOR_FIELDS,
    Entry,
    ErrorBuffer,
    describe_tensors,
    pack_attributes,
)

_logger = logging.getLogger(__name__)
_HOST = torch.device("cpu")


class HostOp:
    """A custom op. A Python one has a `function` to call or trace; a C++ one has `forward` and `backward`."""

    def __init__(
        self,
        domain: str,
        name: str,
        version: int,
        function: Callable[..., Any] | None = None,
        entry: Entry | None = None,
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
        outputs = [torch.empty(size=shape, dtype=dtype, device=_HOST) for shape, dtype in outputs_like]
        self._call(self._forward, attributes, len(inputs), len(outputs), [*map(_on_host, inputs), *outputs])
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
        tensors = [*map(_on_host, inputs), *map(_on_host, outputs), *grads, *results]
        self._call(self._backward, attributes, len(inputs), len(outputs), tensors)
        return [grad.to(x.device) if x.is_floating_point() else None for x, grad in zip(inputs, results)]

    def _call(
        self,
        kernel: Any,
        attributes: Mapping[str, Any],
        inputs: int,
        outputs: int,
        tensors: list[torch.Tensor],
    ) -> None:
        """`tensors` are the inputs and outputs, and then for backward the gradients of outputs and inputs."""
        if self.function is not None:
            raise TypeError(f"{self} is a Python op: call its `function`, and let autograd differentiate it.")
        template, _shapes = describe_tensors(*[(x.shape, x.dtype) for x in tensors])
        described = template[:]
        for index, x in enumerate(tensors):
            described[index * TENSOR_FIELDS] = x.data_ptr() or _null_if_empty(x)
        packed = pack_attributes(attributes)
        error = ErrorBuffer()

        # An IpuCall. All its fields are 8 bytes, and an array fills much faster than a ctypes structure.
        first, step = described.buffer_info()[0], 8 * TENSOR_FIELDS
        gradients = first + (inputs + outputs) * step
        gradient_fields = (gradients, gradients + outputs * step) if kernel is self._backward else (0, 0)
        fields = (inputs, outputs, len(packed), first, first + inputs * step, *gradient_fields)
        call = array.array("Q", (*fields, ctypes.addressof(packed), ctypes.addressof(error)))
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
        entry = ctypes.cast(address, POINTER(Entry)).contents
        if entry.abi != ABI:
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
    x = (x if x.is_cpu else x.cpu()).contiguous()
    return x.resolve_neg() if x.is_neg() else x


def _null_if_empty(x: torch.Tensor) -> int:
    if x.numel():
        raise TypeError(f"A C++ custom op needs real data, and this {type(x).__name__} has none.")
    return 0


def _zero_grad(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros(size=x.shape if x.is_floating_point() else (0,), dtype=x.dtype, device=_HOST)


def _output_grad(output: torch.Tensor, grad: torch.Tensor | None) -> torch.Tensor:
    if grad is None or not output.is_floating_point():
        return _zero_grad(output)
    if grad.shape != output.shape:
        raise ValueError(f"An output has shape {list(output.shape)}, but its gradient {list(grad.shape)}.")
    return _on_host(grad if grad.dtype is output.dtype else grad.to(output.dtype))
