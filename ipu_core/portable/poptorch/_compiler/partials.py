"""Matmuls and convolutions with half partials, in place of torch's, which keep float32 ones."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, fx

from ipu_core import numerics

from .._runtime.arithmetic import Arithmetic
from ..options import Options
from ..poptorch_core import Error
from .graphs import aten, kind_of

# An operator rounds in several places, and each needs a site of its own.
SITE_STRIDE = 1 << 24


class _Products:
    """The operators of one node. Each takes the arguments of its ATen namesake, and rounds all it returns."""

    def __init__(
        self, arithmetic: Arithmetic, rounding: Callable[..., Tensor], site: int, is_gradient: bool, result_shape: Any
    ) -> None:
        self._multiply = lambda place, product, *operands: arithmetic.multiply(
            product, site + place * SITE_STRIDE, is_gradient, *operands
        )
        self._round = lambda value: rounding(value, site, is_gradient, False, "a bias")
        self._result_shape = result_shape

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        left, right = left[None] if left.dim() == 1 else left, right[:, None] if right.dim() == 1 else right
        return self._multiply(1, numerics.matmul_half_partials, left, right).view(self._result_shape)

    def addmm(self, bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        product = self.mm(left, right)
        product = product if alpha == 1 else product.mul_(alpha)
        return self._round(product.add_(bias, alpha=beta) if beta else product)

    def convolution(self, images: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        stride, padding, dilation, transposed, _, groups = settings
        geometry = stride, padding, dilation, groups
        if transposed:
            shape = self._result_shape
            result = self._multiply(1, numerics.conv_input_grad_half_partials, images, weight, shape, *geometry)
        else:
            result = self._multiply(1, numerics.conv_half_partials, images, weight, *geometry)
        return result if bias is None else self._round(result.add_(bias.view(-1, *[1] * (result.dim() - 2))))

    def convolution_backward(self, gradient: Tensor, images: Tensor, weight: Tensor, *settings: Any) -> list[Any]:
        _, stride, padding, dilation, transposed, _, groups, wanted = settings
        geometry = stride, padding, dilation, groups
        results: list[Any] = [None, None, None]
        if wanted[0] and transposed:
            results[0] = self._multiply(1, numerics.conv_half_partials, gradient, weight, *geometry)
        elif wanted[0]:
            product = numerics.conv_input_grad_half_partials
            results[0] = self._multiply(1, product, gradient, weight, images.shape, *geometry)
        if wanted[1]:
            operands = (images, gradient) if transposed else (gradient, images)
            results[1] = self._multiply(2, numerics.conv_weight_grad_half_partials, *operands, weight.shape, *geometry)
        if wanted[2]:
            results[2] = self._round(gradient.sum([0, *range(2, gradient.dim())]))
        return results


_METHODS: dict[Any, str] = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot), "mm"),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addmv), "addmm"),
    aten.convolution: "convolution",
    aten.convolution_backward: "convolution_backward",
}
_UNSUPPORTED = (aten.addbmm, aten._trilinear)


def half_partials_kinds(options: Options) -> set[Any]:
    """The operators whose sums are to be half."""
    matmuls = options.Precision.partials_type
    convolutions = options.Precision.convolution_partials_type or matmuls
    return {
        kind
        for kind in (*_METHODS, *_UNSUPPORTED)
        if (convolutions if "convolution" in _METHODS.get(kind, "") else matmuls) == torch.half
    }


def use_half_partials(
    node: fx.Node, arithmetic: Arithmetic, rounding: Callable[..., Tensor], site: int, is_gradient: bool
) -> None:
    """Rewrite a product with a half result. `rounding` is for the addition of its bias."""
    kind = kind_of(node)
    if kind in _UNSUPPORTED:
        raise Error(f"The portable PopTorch has no half partials for {kind}. Write it with matmul.")
    products = _Products(arithmetic, rounding, site, is_gradient, getattr(node.meta["val"], "shape", None))
    method: Callable[..., Any] = getattr(products, _METHODS[kind])
    node.target = method
    node.meta["own_layout"] = "convolution" in _METHODS[kind]
