"""Tracing one micro batch, forward and backward, on shapes alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental import proxy_tensor

from ... import strict
from .. import _recording
from .._arguments import Arguments
from .._logging import logger
from .._module_state import ModuleState
from .._nested import refuse_hidden_tensors, skeleton, tensors_in
from .._scopes import Scopes
from .._stages.parts import Parts, label_writes
from .._strict.state import state_breaches
from ..options import Options
from ..poptorch_core import Error
from . import graphs, zero_gradients
from .caches import register_cache_parsers
from .fake_run import FakeRun
from .functional import lift_constants, make_functional, mutated_inputs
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
    parameter_count: int  # Buffers follow them in the state.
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
    run = FakeRun(model, state, arguments.micro_batch, training)
    tensors, fake_state, fake_inputs, trainable = run.real_state, run.state, run.inputs, run.trainable
    (fake_scale,) = run.fakes_of([torch.empty(())])
    hooked = [state.names[index] for index in trainable if tensors[index]._backward_hooks]
    if hooked:
        logger.warning(f"The gradient hooks of {', '.join(hooked)} have no effect: gradients stay on the device.")
    emulation = options.Precision._emulation
    trained: list[int] = []
    returned: list[Any] = []
    calls: list[object] = []
    losses: list[Tensor] = []

    def micro_batch(*_: Tensor) -> list[Tensor]:
        graph = _graph_being_traced()
        bound = arguments.with_tensors(fake_inputs)
        recording = _recording.Recording(graph, training, run.real_weights)
        recording.strided_groups = options._Popart._flag("groupNormStridedChannelGrouping")
        recording.scopes = Scopes(emulation, recording.position)
        parts = Parts(options.Distributed._spread, recording)
        with forgetting_stand_ins(model), run.forward(recording), warning_of_seeding(graph):
            returned.append(model(*bound.args, **bound.kwargs))
        register_cache_parsers(returned[0])
        refuse_hidden_tensors(returned[0], "The output")
        if any(each.numel() == 0 for each in tensors_in(returned[0])):
            raise Error("An output is empty, and the IPU has no zero-sized tensors.")
        nodes = list(graph.nodes)
        weights = dict(zip(state.names[: state.parameter_count], nodes))
        place(nodes, recording.blocks, weights, options, training)
        parts.end_forward()
        results = tensors_in(returned[0])
        if training and not trainable:
            find_loss(recording, needs_gradient=False)
            strict.warn_once("Warning: no parameter of this trainingModel requires grad, so it trains nothing.")
        elif training:
            loss = find_loss(recording)
            losses.append(loss)
            parts.begin_backward(loss)
            seed = fake_scale.to(loss.dtype).reshape(loss.shape)
            parameters = {state.names[i]: fake_state[i] for i in trainable}
            # A hook or a custom backward may read the module's weights, and must not get the host's.
            with state.replaced_by(fake_state), refusing_own_recomputation(graph, parameters):
                gradients = torch.autograd.grad(loss, list(parameters.values()), seed, allow_unused=True)
            trained.extend(i for i, gradient in zip(trainable, gradients) if gradient is not None)
            results += [gradient for gradient in gradients if gradient is not None]
        calls.extend(recording.calls)
        recording.scopes.label(graph)
        parts.label()
        return results

    fakes = [*fake_state, *fake_inputs, fake_scale]
    with run.tracing():
        module = proxy_tensor.make_fx(micro_batch, zero_gradients.DECOMPOSITIONS)(*fakes)
    zero_gradients.keep_zero(module.graph)
    for node in list(module.graph.nodes):  # A read of a value, whose refusal the model has caught.
        if node.target is torch.ops.aten._local_scalar_dense.default and not node.users:
            module.graph.erase_node(node)
    constants = lift_constants(module)
    graph = make_functional(module.graph, [*fakes, *run.fakes_of(constants, widen=False)], run.mode)
    graphs.remove_dead_code(graph)
    if options.Distributed._spread.processes > 1:
        label_writes(graph)

    changed = mutated_inputs(graph)
    changed_state = [i for i in changed if i < len(fake_state)]
    if any(i >= len(fakes) for i in changed):
        raise Error("forward changes a tensor that is neither an input nor a buffer. Use register_buffer().")
    _check_replicated_buffers([state.names[i] for i in changed_state], options)
    for warning in run.warnings:
        strict.warn_once(warning)
    for kind, text in (*run.breaches, *state_breaches(model, [tensors[i] for i in changed_state])):
        strict.breach(kind, Error(text))
    return Trace(
        graph=graph,
        constants=constants,
        inputs=_shapes(fake_inputs),
        state=_shapes(fake_state),
        state_names=state.names,
        parameter_count=state.parameter_count,
        outputs=_shapes(tensors_in(returned[0]), widen=emulation is not None),
        output_structure=skeleton(returned[0]),
        trained=trained,
        changed_state=changed_state,
        changed_inputs=[i - len(fake_state) for i in changed if i >= len(fake_state)],
        calls=calls,
        loss_dtype=losses[0].dtype if losses else None,
    )


def _shapes(tensors: list[Tensor], widen: bool = False) -> list[Tensor]:
    """`widen` is for halves that stand for another format, whose values only float32 can bring to the host."""
    dtypes = [graphs.held_dtype(tensor.dtype) if widen else tensor.dtype for tensor in tensors]
    return [torch.empty(tensor.shape, dtype=dtype, device="meta") for tensor, dtype in zip(tensors, dtypes)]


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
