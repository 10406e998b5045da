"""Tracing one micro batch, forward and backward, on shapes alone."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Iterator

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor

from ... import strict
from .. import _recording
from .._arguments import Arguments
from .._logging import logger
from .._module_state import ModuleState
from .._nested import refuse_hidden_tensors, skeleton, tensors_in
from .._strict.forward import CheckedFunctions
from .._strict.state import state_breaches
from ..options import Options
from ..poptorch_core import Error
from . import graphs
from .caches import register_cache_parsers
from .failures import pointing_at_the_users_line
from .frozen import noticing_frozen_state
from .functional import lift_constants, make_functional, mutated_inputs
from .layers import traceable_layers
from .losses import find_loss
from .placement import place
from .recomputation import refusing_own_recomputation, warning_of_seeding
from .side_effects import forgetting_stand_ins

# Replicas keep these apart without being asked.
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


@dataclasses.dataclass
class Trace:
    """A graph from (state, inputs, loss scale, constants) to (outputs, gradients).

    It changes nothing in place, but for `copy_` into state and inputs at its very end.
    """

    graph: fx.Graph
    constants: list[Tensor]
    inputs: list[Tensor]  # Shapes and dtypes only, as are `state` and `outputs`.
    state: list[Tensor]
    state_names: list[str]
    outputs: list[Tensor]
    output_structure: Any
    trained: list[int]  # Places in the state of the parameters that have a gradient.
    changed_state: list[int]
    changed_inputs: list[int]
    calls: list[object]
    loss_dtype: torch.dtype | None

    def gradient_nodes(self) -> set[fx.Node]:
        """The backward pass, which is all that depends on the loss scale."""
        found = {graphs.placeholders(self.graph)[len(self.state) + len(self.inputs)]}
        for node in graphs.operations(self.graph):
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found


def trace(model: nn.Module, state: ModuleState, arguments: Arguments, options: Options, training: bool) -> Trace:
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    tensors = state.tensors()
    fake_state = stand_ins_for(tensors, fake_mode)
    fake_inputs = stand_ins_for(arguments.micro_batch, fake_mode)
    (fake_scale,) = stand_ins_for([torch.empty(())], fake_mode)
    trainable = [i for i in range(state.parameter_count) if training and tensors[i].requires_grad]
    for index in trainable:
        fake_state[index].requires_grad_()
    hooked = [state.names[index] for index in trainable if tensors[index]._backward_hooks]
    if hooked:
        logger.warning(f"The gradient hooks of {', '.join(hooked)} have no effect: gradients stay on the device.")
    trained: list[int] = []
    returned: list[Any] = []
    calls: list[object] = []
    losses: list[Tensor] = []
    breaches: list[strict.Breach] = []
    warnings: list[str] = []

    def micro_batch(*_: Tensor) -> list[Tensor]:
        graph = _graph_being_traced()
        bound = arguments.with_tensors(fake_inputs)
        recording = _recording.Recording(graph, training, lambda: state.replaced_by(tensors))
        functions = CheckedFunctions(recording, tensors, fake_state, fake_mode, counters, fake_inputs, breaches)
        with forgetting_stand_ins(model), noticing_frozen_state(model, warnings):  # noqa: SIM117
            with state.replaced_by(fake_state), _recording.into(recording), functions, warning_of_seeding(graph):
                returned.append(model(*bound.args, **bound.kwargs))
        register_cache_parsers(returned[0])
        refuse_hidden_tensors(returned[0], "The output")
        if any(each.numel() == 0 for each in tensors_in(returned[0])):
            raise Error("An output is empty, and the IPU has no zero-sized tensors.")
        nodes = list(graph.nodes)
        weights = dict(zip(state.names[: state.parameter_count], nodes))
        place(nodes, recording.blocks, weights, options, training)
        results = tensors_in(returned[0])
        if training:
            loss = find_loss(recording)
            losses.append(loss)
            seed = fake_scale.to(loss.dtype).reshape(loss.shape)
            parameters = {state.names[i]: fake_state[i] for i in trainable}
            # A hook or a custom backward may read the module's weights, and must not get the host's.
            with state.replaced_by(fake_state), refusing_own_recomputation(graph, parameters):
                gradients = torch.autograd.grad(loss, list(parameters.values()), seed, allow_unused=True)
            trained.extend(i for i, gradient in zip(trainable, gradients) if gradient is not None)
            results += [gradient for gradient in gradients if gradient is not None]
        calls.extend(recording.calls)
        return results

    fakes = [*fake_state, *fake_inputs, fake_scale]
    with traceable_layers(model) as counters, pointing_at_the_users_line():  # noqa: SIM117
        with device_neutral_operations(), torch.set_grad_enabled(training), fake_mode:
            module = proxy_tensor.make_fx(micro_batch)(*fakes)
    constants = lift_constants(module)
    graph = make_functional(module.graph, [*fakes, *stand_ins_for(constants, fake_mode, widen=False)], fake_mode)
    graphs.remove_dead_code(graph)

    changed = mutated_inputs(graph)
    changed_state = [i for i in changed if i < len(fake_state)]
    if any(i >= len(fakes) for i in changed):
        raise Error("forward changes a tensor that is neither an input nor a buffer. Use register_buffer().")
    _check_replicated_buffers([state.names[i] for i in changed_state], options)
    for warning in warnings:
        strict.warn_once(warning)
    for kind, text in (*breaches, *state_breaches(model, [tensors[i] for i in changed_state])):
        strict.breach(kind, Error(text))
    return Trace(
        graph=graph,
        constants=constants,
        inputs=_shapes(fake_inputs),
        state=_shapes(fake_state),
        state_names=state.names,
        outputs=_shapes(tensors_in(returned[0])),
        output_structure=skeleton(returned[0]),
        trained=trained,
        changed_state=changed_state,
        changed_inputs=[i - len(fake_state) for i in changed if i >= len(fake_state)],
        calls=calls,
        loss_dtype=losses[0].dtype if losses else None,
    )


def stand_ins_for(tensors: list[Tensor], fake_mode: FakeTensorMode, widen: bool = True) -> list[Tensor]:
    specs = [(t.shape, graphs.traced_dtype(t.dtype) if widen else t.dtype) for t in tensors]
    with fake_mode:
        return [torch.empty(shape, dtype=dtype) for shape, dtype in specs]


def _shapes(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]


def _graph_being_traced() -> fx.Graph:
    mode: Any = proxy_tensor.get_innermost_proxy_mode()
    return mode.tracer.graph


def _check_replicated_buffers(changed: list[str], options: Options) -> None:
    changed = [name for name in changed if name.rpartition(".")[2] not in _BATCH_NORM_BUFFERS]
    if changed and options.replication_factor * options.Distributed.numProcesses > 1 and options.broadcast_buffers:
        raise Error(
            f"forward changes the buffer {changed[0]}, which replicas cannot keep in step. "
            "Options.broadcastBuffers(False) gives each replica its own copy."
        )


@contextlib.contextmanager
def device_neutral_operations() -> Iterator[None]:
    """Keep the CPU's own fused kernels out of the graph, so that it runs on any device."""
    cuda = torch.backends.cuda  # The attention switches live here, and govern the CPU too.
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        undo.callback(cuda.enable_flash_sdp, cuda.flash_sdp_enabled())
        cuda.enable_flash_sdp(False)
        if hasattr(cuda, "allow_fp16_bf16_reduction_math_sdp"):  # Else half attention is computed in float32.
            undo.callback(cuda.allow_fp16_bf16_reduction_math_sdp, cuda.fp16_bf16_reduction_math_sdp_allowed())
            cuda.allow_fp16_bf16_reduction_math_sdp(True)
        yield
