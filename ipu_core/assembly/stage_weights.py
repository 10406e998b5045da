"""Which weights a process holds when `ipu.stage_processes` spreads a replica's stages over several."""

from __future__ import annotations

import bisect
import itertools
from typing import Any, Iterable, Mapping

import torch
from torch import Tensor, nn

from ipu_core import backend, processes
from ipu_core.config import Config, InputError
from ipu_core.interfaces import Data
from ipu_core.models.absent import give_up
from ipu_core.planner import Layout
from ipu_core.tasks.base import Task

from .assemble import assemble
from .network import Network, build_network
from .outline import without_weights
from .survey import lay_out


def build_own_share(config: Config, data: Data, weights: Mapping[str, Tensor] | None) -> Network:
    """As `build_network`. One of our models is laid out on shapes first, so that others' weights are never read."""
    others: list[str] = []
    stages, model = processes.across_stages(), config.model
    if stages.size > 1 and model.is_ours and (weights is not None or model.arguments.get("pretrained")):
        outline = without_weights(config, data)
        holders = _holders(lay_out(*assemble(outline, data, config), config, data))
        others = [name for name, each in outline.named_parameters() if stages.rank not in holders[id(each)]]
    return build_network(model, config.seed, data, weights, config=config, others=others)


def share_out(task: Task, optimizer: Any, layout: Layout) -> None:
    """Give up the weights of other processes' stages, and start all the copies of each of the rest alike."""
    stages = processes.across_stages()
    if stages.size == 1:
        processes.current().broadcast_([*task.parameters(), *task.buffers()])
        return
    holders, weights = _holders(layout), dict(task.named_parameters())
    for name, weight in weights.items():
        if stages.rank in holders[id(weight)] and backend.is_absent(weight):
            raise InputError(
                f"{name} was left to another process, as the model's config alone gives another split than its "
                f"weights do. Set ipu.layers_per_ipu={layout.layers_per_ipu}."
            )
        first, *others = holders[id(weight)]
        for other in others:
            stages.hand_over_(weight if stages.rank in (first, other) else None, first, other)
    names = [name for name, each in weights.items() if stages.rank not in holders[id(each)]]
    stand_ins = give_up(task, names)
    for group in optimizer.param_groups:
        group["params"] = [stand_ins.get(id(each), each) for each in group["params"]]
    processes.across_replicas().broadcast_(each for each in task.parameters() if not backend.is_absent(each))
    processes.current().broadcast_(task.buffers())


def take_first_weights(model: nn.Module, weights: Mapping[str, Tensor] | None) -> None:
    """Give every process's model its share of these, which only the first process has."""
    group = processes.current()
    if processes.across_stages().size == 1:
        if weights is not None:
            model.load_state_dict(weights)
        group.broadcast_(model.state_dict().values())
        return
    for name, own in model.state_dict().items():
        value = torch.empty(own.shape, dtype=own.dtype)
        group.broadcast_([value if weights is None else value.copy_(weights[name])])
        own.copy_(value)


def check_savers(callbacks: Iterable[Any]) -> None:
    """These are Lightning's, and would write the model from the first process."""
    count = processes.across_stages().size
    for callback in callbacks if count > 1 else ():
        raise InputError(
            f"The callback {type(callback).__name__} saves the model from one process, but with "
            f"ipu.stage_processes={count} none has all its weights. Leave it out: the run writes checkpoints itself."
        )


def _holders(layout: Layout) -> dict[int, list[int]]:
    """By each weight's `id`, the processes of a pipeline that use it. All hold one that training does not use."""
    count, ipus = processes.across_stages().size, len(layout.layers_per_ipu)
    if layout.estimate is None:
        raise InputError(
            f"ipu.stage_processes={count} must know which stage uses each weight. {layout.note} "
            "Put that right, or use ipu.stage_processes=1."
        )
    # The survey's part 0 is the stem, the layers follow, and the last is the head.
    first_parts = [1 + layers for layers in itertools.accumulate(layout.layers_per_ipu[:-1])]
    return {
        weight.identity: sorted(
            {bisect.bisect_right(first_parts, part) * count // ipus for part in weight.parts} or range(count)
        )
        for weight in layout.estimate.estimator.survey.weights
    }
