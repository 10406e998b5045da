"""`custom_op` in a trace. A Python op is traced like other code, and a C++ op is called from the graph."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, fx

from ipu_core.formats import FLOAT16

from ...host_ops import HostOp
from .._recording import Recording
from .._scopes import narrow_format
from ..poptorch_core import Error
from .graphs import held_dtype, is_half, operations
from .opaque import Call, call_of, inputs_of


class _HostCall(Call):
    def __init__(self, run: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], results_like: Sequence[Tensor]):
        super().__init__(results_like)
        self.run = run
        self.input_dtypes = [each.dtype for each in inputs]


def record_host_call(
    recording: Recording, run: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor], like: Sequence[Tensor]
) -> list[Tensor]:
    """Have the graph call `run` on real tensors, for results shaped and typed as `like`. It has no gradient."""
    call = _HostCall(run, inputs, like)
    recording.calls.append(call)
    return call.record(inputs)


def record_custom_op(
    recording: Recording, op: HostOp, inputs: list[Tensor], examples: list[Tensor], attributes: dict[str, Any]
) -> list[Tensor]:
    if op.function:
        return _like_examples(op.function(*inputs, **attributes), examples, op)
    outputs_like = [(each.shape, each.dtype) for each in examples]
    floating = [index for index, each in enumerate(inputs) if each.is_floating_point()]
    first_output, first_gradient = len(inputs), len(inputs) + len(examples)

    record = functools.partial(record_host_call, recording)

    def run_backward(tensors: list[Tensor]) -> list[Any]:
        parts = tensors[:first_output], tensors[first_output:first_gradient], tensors[first_gradient:]
        gradients = op.backward(*parts, attributes)
        return [gradients[index] for index in floating]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = record(lambda real: op.forward(real, outputs_like, attributes), tensors, examples)
            ctx.save_for_backward(*tensors, *outputs)
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
            if not op.has_gradient:
                raise Error(f"The custom op {op} has no gradient, so a model cannot train through it.")
            gradients = record(run_backward, [*ctx.saved_tensors, *output_gradients], [inputs[i] for i in floating])
            return tuple(map(dict(zip(floating, gradients)).get, range(len(inputs))))

    return list(Function.apply(*inputs))


def _like_examples(returned: Any, examples: list[Tensor], op: HostOp) -> list[Tensor]:
    outputs = [returned] if isinstance(returned, Tensor) else list(returned)
    shapes, expected = ([tuple(each.shape) for each in tensors] for tensors in (outputs, examples))
    if shapes != expected:
        raise Error(f"The custom op {op} gives shapes {shapes}, but example_outputs has {expected}.")
    return [output.to(example.dtype) for output, example in zip(outputs, examples)]


def lower_custom_ops(graph: fx.Graph) -> None:
    for node in operations(graph):
        call = call_of(node)
        if isinstance(call, _HostCall):
            format = narrow_format(node)
            if format != FLOAT16 and (torch.half in call.input_dtypes or is_half(node)):
                raise Error(
                    f"An op on the host takes float16 or float32, and not {format.name}. Give its module one of those "
                    "in precision.layers."
                )
            node.target, node.args = _with_true_dtypes(call), (inputs_of(node),)


def _with_true_dtypes(call: _HostCall) -> Callable[[list[Tensor]], list[Tensor]]:
    def custom_op(tensors: list[Tensor]) -> list[Tensor]:
        results = call.run([tensor.to(dtype) for tensor, dtype in zip(tensors, call.input_dtypes)])
        return [result.to(held_dtype(result.dtype)) for result in results]

    return custom_op
