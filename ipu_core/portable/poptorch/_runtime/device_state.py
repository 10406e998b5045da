"""All that decides a program's later bits and is not in its module's `state_dict`, as named CPU tensors.

Each of several processes reads its own replicas' entries. Merged, those are the state of one process with all the
replicas, and from that any process can be restored.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor

from .._module_state import ModuleState
from ..poptorch_core import Error
from .program import Program

_OPTIMIZER = "optimizer/"
_SCALES = "scales/"
_OF_A_REPLICA = re.compile(r"generator(\d*)$|replica(\d+)/")


def has_one_stream(state: dict[str, Tensor]) -> bool:
    return [key for key in state if key.startswith("generator")] == ["generator"]


def read(program: Program, module: ModuleState, attached: bool, copy: bool) -> dict[str, Tensor]:
    """Attaching sends replica 0's buffers to every replica, so those are what a detached program goes on from."""
    state = {
        "seed": torch.tensor(divmod(program.arithmetic.seed % 2**64, 2**32)),
        "inference_calls": torch.tensor(program.inference_calls),
    }
    state.update({stream.name: stream.state.clone() for stream in program.streams})
    if program.updater:
        state.update({_OPTIMIZER + name: value for name, value in program.updater.read_state(copy).items()})
    if program.arithmetic.history:
        state.update({_SCALES + name: value for name, value in program.arithmetic.history.read().items()})
    for key, (replica, index) in _buffers(program, module).items():
        value = program.replica_states[replica][index] if attached else module.tensors()[index].detach()
        state[key] = value.to("cpu", module.tensors()[index].dtype, copy=True).contiguous()
    return state


def write(program: Program, module: ModuleState, state: dict[str, Tensor]) -> None:
    """For a program that has just been sent its module's weights."""
    buffers = _buffers(program, module)
    state = {key: value for key, value in state.items() if not _is_held_elsewhere(key, program)}
    if program.arithmetic.history:
        scales = [key for key in state if key.startswith(_SCALES)]
        program.arithmetic.history.write({key[len(_SCALES) :]: state.pop(key) for key in scales})
    optimizer = {key[len(_OPTIMIZER) :]: value for key, value in state.items() if key.startswith(_OPTIMIZER)}
    expected = {"seed", "inference_calls", *buffers, *(stream.name for stream in program.streams)}
    unlike = expected ^ {key for key in state if not key.startswith(_OPTIMIZER)}
    if bool(optimizer) != bool(program.updater):
        unlike.add("the optimiser's state")
    if unlike:
        raise Error(f"The saved device state is another program's: they differ in {', '.join(sorted(unlike))}.")
    high, low = state["seed"].tolist()
    program.arithmetic.seed = high * 2**32 + low
    program.inference_calls = int(state["inference_calls"])
    for stream in program.streams:
        stream.state = state[stream.name].clone()
    with torch.inference_mode(False), torch.no_grad():
        if program.updater:
            program.updater.write_state(optimizer)
        for key, (replica, index) in buffers.items():
            program.replica_states[replica][index].copy_(state[key])
            if program.replicas[replica] == 0:
                module.tensors()[index].copy_(state[key])


def read_random_state(program: Program) -> list[int]:
    streams = [byte for stream in program.streams for byte in stream.state.tolist()]
    return [program.arithmetic.seed % 2**64, program.inference_calls, *streams]


def write_random_state(program: Program, state: list[int]) -> None:
    expected = len(read_random_state(program))
    if len(state) != expected:
        raise Error(f"This model's rng_state has {expected} numbers, but it was given {len(state)}.")
    program.arithmetic.seed, program.inference_calls = state[:2]
    for stream, saved in zip(
        program.streams, torch.tensor(state[2:], dtype=torch.uint8).chunk(len(program.streams) or 1)
    ):
        stream.state = saved.clone()


def _is_held_elsewhere(key: str, program: Program) -> bool:
    match = _OF_A_REPLICA.match(key)
    replica = int(match[1] or match[2] or 0) if match else program.replicas[0]
    return replica < program.all_replicas and replica not in program.replicas


def _buffers(program: Program, module: ModuleState) -> dict[str, tuple[int, int]]:
    """The local replica and the place of each changing buffer that the module's `state_dict` lacks."""
    return {
        f"replica{replica}/{module.names[index]}": (local, index)
        for local, replica in enumerate(program.replicas)
        for index in program.private_state
        if replica or not program.updater or index not in module.persistent
    }
