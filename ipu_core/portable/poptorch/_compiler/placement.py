"""Giving each operation of `forward` its stage and IPU, and checking the rules of the strategy."""

from __future__ import annotations

from torch import fx

from ipu_core.pipeline import least_accumulation

from .._logging import logger
from .._recording import BlockMark
from .._strategies import ExecutionStrategy, Location
from ..enums import ConnectionType
from ..options import Options
from ..poptorch_core import Error

_MAX_IPUS = 64
_START = Location(stage=0, ipu=0)


def place(
    forward: list[fx.Node],
    marks: list[BlockMark],
    weights: dict[str, fx.Node],
    options: Options,
    training: bool,
) -> None:
    """Set `meta["location"]` on the nodes of `forward`, or raise what the IPU's compiler would."""
    locations = locate_blocks(marks, options.execution_strategy)
    path = [_START, *(locations[mark.block_id] for mark in marks if mark.block_id is not None)]
    _label_nodes(forward, marks, locations)
    if options.execution_strategy._is_pipeline:
        _check_stage_order(path)
        _check_depth(path, options, training)
    _check_shared_weights(weights)
    _check_ipu_count(max(location.ipu for location in path) + 1, options)


def locate_blocks(marks: list[BlockMark], strategy: ExecutionStrategy) -> dict[str, Location]:
    locations: dict[str, Location] = {}
    for _, block_id, ipu_id in marks:
        if block_id is not None and block_id not in locations:
            locations[block_id] = strategy._locate(block_id, ipu_id, len(locations))
            if locations[block_id].ipu < 0:
                raise Error(f"Block {block_id!r} is on IPU {locations[block_id].ipu}, but ids start from 0.")
    return locations


def _label_nodes(forward: list[fx.Node], marks: list[BlockMark], locations: dict[str, Location]) -> None:
    # Of several marks at one position, the last holds.
    block_at = {mark.position: mark.block_id for mark in marks}
    location: Location | None = _START
    for position, node in enumerate(forward):
        if position in block_at:
            block_id = block_at[position]
            location = None if block_id is None else locations[block_id]
        if node.op == "call_function":
            if location is None:
                raise Error(f"No active Block: {node.target} runs after a Block has closed, and outside any other.")
            node.meta["location"] = location


def _check_stage_order(path: list[Location]) -> None:
    for index, (before, after) in enumerate(zip(path, path[1:])):
        if after.stage < before.stage:
            raise Error(
                f"Pipeline stages must ascend, but stage {after.stage} runs after stage {before.stage}. To come "
                "back to an IPU, use new blocks and PipelinedExecution(AutoStage.AutoIncrement)."
            )
        if index > 0 and after.stage == before.stage and after.ipu != before.ipu:
            raise Error(f"Stage {after.stage} has blocks on IPUs {before.ipu} and {after.ipu}, but needs one IPU.")


def _check_depth(path: list[Location], options: Options, training: bool) -> None:
    stages = 1 + sum(before.ipu != after.ipu for before, after in zip(path, path[1:]))
    accumulation = options.Training.gradient_accumulation
    if training and accumulation < least_accumulation(stages):
        raise Error(
            f"Training a pipeline of {stages} stages needs Options.Training.gradientAccumulation of at least "
            f"2 x {stages} - 1 = {least_accumulation(stages)}, but it is {accumulation}. Under "
            "poptorch.PipelinedExecution, the backward pass adds to the number of pipeline stages."
        )
    if not training and options.device_iterations < stages:
        raise Error(
            f"Inference on a pipeline of {stages} stages needs Options.deviceIterations of at least {stages}, "
            f"but it is {options.device_iterations}. poptorch.PipelinedExecution must fill all its pipeline stages."
        )


def _check_shared_weights(weights: dict[str, fx.Node]) -> None:
    for name, node in weights.items():
        ipus = sorted({user.meta["location"].ipu for user in node.users if "location" in user.meta})
        if len(ipus) > 1:
            raise Error(f"Weight {name} is used on IPUs {ipus}, but layers that share a weight must share an IPU.")


def _check_ipu_count(per_replica: int, options: Options) -> None:
    count = per_replica * options.replication_factor
    need = f"The model needs {per_replica} IPUs x {options.replication_factor} replicas = {count} IPUs"
    if count > _MAX_IPUS * options.Distributed._spread.processes:
        raise Error(f"{need}, but one process can have at most {_MAX_IPUS}.")
    reserved = 1 << (count - 1).bit_length()
    if reserved == count or options.ipu_model or options.connection_type is ConnectionType.Never:
        return
    if not options.auto_round_num_ipus:
        raise Error(f"{need}, which is not a power of two. Options.autoRoundNumIPUs(True) reserves {reserved}.")
    logger.warning(f"{need}. Reserving {reserved}, the next power of two, leaves {reserved - count} idle.")
