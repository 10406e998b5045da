"""Noting each ATen operation as it runs on stand-ins. It is several times quicker than building an fx graph."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from typing import Any, Iterable

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..poptorch._scopes import Scopes, weight_format
from .chips import FLOPS_PER_ELEMENT
from .survey import Operation, Segment

aten = torch.ops.aten
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_CONVOLUTIONS = {aten.convolution, aten._convolution}


class Recorder(TorchDispatchMode):
    def __init__(self, scopes: Scopes) -> None:
        super().__init__()
        self.scopes = scopes
        self.operations: list[Operation] = []
        self.segments = [Segment(0, "part")]
        self.sizes: list[int] = []
        self.users: dict[int, set[int]] = defaultdict(set)  # By a tensor's `id`, the parts whose forward takes it.
        self._places: dict[int, int] = {}
        self._made: list[tuple[Tensor, int]] = []
        self._alive: list[Any] = []  # Or their addresses would be used again.
        self._serialized: dict[tuple[int, int, int], int] = {}  # A piece's bytes, by segment, FLOPs and whole bytes.
        self._segment = 0
        self._backward = False

    def begin_segment(self, label: str, part: int | None = None) -> None:
        if not self._backward:
            self._segment = len(self.segments)
            self.segments.append(Segment(self.segments[-1].part if part is None else part, label))

    def begin_backward(self, loss: Tensor) -> None:
        """Have each of autograd's nodes put us back in the segment that made it."""
        self._backward = True
        seen = {None}
        for tensor, segment in [*self._made, (loss, self._segment)]:
            waiting: list[Any] = [tensor.grad_fn]
            while waiting:
                node = waiting.pop()
                if node not in seen:
                    seen.add(node)
                    node.register_prehook(functools.partial(self._return_to, segment))
                    waiting += [earlier for earlier, _ in node.next_functions]

    def serialize_last_product(self, whole: Tensor, pieces: int) -> None:
        """Its two gradients are products of matrices of the same three sizes, and are split as it is."""
        index = max(i for i, each in enumerate(self.operations) if each.operand_bytes)
        product, kept = self.operations[index], self._product_bytes([whole], [])
        piece = kept + (product.operand_bytes - kept) // pieces
        self._serialized[product.segment, product.flops, product.operand_bytes] = piece
        self.operations[index] = product._replace(operand_bytes=piece)

    def place_of(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._places:
            self._places[storage._cdata] = len(self.sizes)
            self._alive.append(storage)
            self.sizes.append(math.ceil(storage.nbytes() // tensor.element_size() * self._element_bytes(tensor)))
        return self._places[storage._cdata]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        results = _tensors([result])
        if not results:
            return result
        operands = _tensors([*args, *(kwargs or {}).values()])
        reads = tuple(map(self.place_of, operands))
        for each in () if self._backward else operands:
            self.users[id(each)].add(self.segments[-1].part)
        made = [each for each in results if self.place_of(each) not in reads]
        self._made += [(each, self._segment) for each in made]
        product = _product_flops(func.overloadpacket, args, results)
        written = results if func._schema.is_mutable else made
        elements = max(each.numel() for each in (*operands, *written)) if written else 0
        size = self._product_bytes(operands, results) if product else 0
        self.operations.append(
            Operation(
                func,
                (args, kwargs or {}),
                self._segment,
                self._backward,
                reads,
                tuple(map(self.place_of, made)),
                product or FLOPS_PER_ELEMENT * elements,
                results[0].dtype == torch.float16,
                self._serialized.get((self._segment, product, size), size) if self._backward else size,
            )
        )
        return result

    def _element_bytes(self, tensor: Tensor) -> float:
        scope = self.scopes.current
        return scope.formats.narrow.bits / 8 if scope and tensor.dtype == torch.half else element_bytes(tensor)

    def _product_bytes(self, operands: list[Tensor], results: list[Tensor]) -> int:
        """Where the kinds of operand have formats of different sizes, each counts as the widest."""
        formats = self.scopes.current.formats.products if self.scopes.current else (None,)
        sizes = [max(each.bits / 8 if each else self._element_bytes(tensor) for each in formats) for tensor in operands]
        sizes += map(self._element_bytes, results)
        return math.ceil(sum(each.numel() * size for each, size in zip((*operands, *results), sizes)))

    def _return_to(self, segment: int, gradients: Any) -> None:
        self._segment = segment


def element_bytes(tensor: Tensor) -> float:
    """An IPU has no 64-bit types. The host's float32 may hold a weight of a narrower format."""
    return weight_format(tensor).bits / 8 if tensor.is_floating_point() else min(tensor.element_size(), 4)


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    flat = (each for value in values for each in (value if isinstance(value, (list, tuple)) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def _product_flops(kind: Any, args: Any, results: list[Tensor]) -> int:
    """Of a matmul or convolution, and 0 for any other operation."""
    if kind in _PRODUCTS:
        return 2 * results[0].numel() * args[-2].shape[-1]
    if kind in _CONVOLUTIONS:
        images, kernels, transposed, output, passes = args[0], args[1], args[6], results[0], 1
    elif kind is aten.convolution_backward:
        output, images, kernels, transposed, passes = args[0], args[1], args[2], args[7], sum(args[-1][:2])
    else:
        return 0
    return 2 * passes * (images if transposed else output).numel() * kernels.shape[1:].numel()
