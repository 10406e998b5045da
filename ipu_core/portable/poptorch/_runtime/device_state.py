"""All that decides a program's later bits and is not in its module's `state_dict`, as named CPU tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from .._module_state import ModuleState
from ..poptorch_core import Error
from .program import Program

_OPTIMIZER = "optimizer/"


def read(program: Program, module: ModuleState, attached: bool) -> dict[str, Tensor]:
    """Attaching sends replica 0's buffers to every replica, so those are what a detached program goes on from."""
    state = {
        "seed": torch.tensor(divmod(program.arithmetic.seed % 2**64, 2**32)),
        "inference_calls": torch.tensor(program.inference_calls),
    }
    if program.random:
        state["generator"] = program.random.state.clone()
    if program.updater:
        state.update({_OPTIMIZER + name: value for name, value in program.updater.read_state().items()})
    for key, (replica, index) in _buffers(program, module).items():
        value = program.replica_states[replica][index] if attached else module.tensors()[index].detach()
        state[key] = value.to("cpu", module.tensors()[index].dtype, copy=True).contiguous()
    return state


def write(program: Program, module: ModuleState, state: dict[str, Tensor]) -> None:
    """For a program that has just been sent its module's weights."""
    buffers = _buffers(program, module)
    optimizer = {key[len(_OPTIMIZER) :]: value for key, value in state.items() if key.startswith(_OPTIMIZER)}
    expected = {"seed", "inference_calls", *buffers, *(["generator"] if program.random else [])}
    unlike = expected ^ {key for key in state if not key.startswith(_OPTIMIZER)}
    if bool(optimizer) != bool(program.updater):
        unlike.add("the optimiser's state")
    if unlike:
        raise Error(f"The saved device state is another program's: they differ in {', '.join(sorted(unlike))}.")
    high, low = state["seed"].tolist()
    program.arithmetic.seed = high * 2**32 + low
    program.inference_calls = int(state["inference_calls"])
    if program.random:
        program.random.state = state["generator"].clone()
    with torch.inference_mode(False), torch.no_grad():
        if program.updater:
            program.updater.write_state(optimizer)
        for key, (replica, index) in buffers.items():
            program.replica_states[replica][index].copy_(state[key])
            if replica == 0:
                module.tensors()[index].copy_(state[key])


def _buffers(program: Program, module: ModuleState) -> dict[str, tuple[int, int]]:
    """The replica and the place of each changing buffer that the module's `state_dict` lacks."""
    return {
        f"replica{replica}/{module.names[index]}": (replica, index)
        for replica in range(len(program.replica_states))
        for index in program.private_state
        if replica or not program.updater or index not in module.persistent
    }
