"""The execution report of a user's own program, laid out by its blocks and options."""

from __future__ import annotations

import inspect
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..poptorch import Options, logger
from ..poptorch._arguments import Arguments
from ..poptorch._compiler.placement import locate_blocks
from ..poptorch._recording import BlockMark
from .chips import CHIPS
from .estimate import Estimate, Estimator, Setting, Stage
from .optimizers import optimizer_storage
from .page import REPORT, report_page
from .tracing import take_survey

_CHIP = CHIPS["GC200"]  # All three have the same memory.


def write_report(
    model: nn.Module, args: Any, options: Options, optimizer: torch.optim.Optimizer, title: str, folder: str | None
) -> None:
    """`args` are those of a whole call. A report that cannot be made is no reason to stop training."""
    path = Path(folder or ".", REPORT).absolute()
    try:
        path.write_bytes(report_page(_estimate(model, args, options, optimizer), title))
    except Exception as error:
        logger.warning(f"autoreport could not write {path}: {error}")
    else:
        logger.warning(f"autoreport wrote {path}. It holds estimates and this host's times, not Poplar's profile.")


def _estimate(model: nn.Module, args: Any, options: Options, optimizer: torch.optim.Optimizer) -> Estimate:
    count = options._input_micro_batches()
    arguments = Arguments(inspect.signature(model.forward), args, {}, count, f"{count} micro batches")
    survey = take_survey(model, model, arguments.with_tensors(arguments.micro_batch).args)
    locations = locate_blocks([BlockMark(0, *block) for block in survey.blocks], options.execution_strategy)
    ipus = [0, *(locations[name].ipu for name, _ in survey.blocks)]
    runs = [(ipu, list(parts)) for ipu, parts in itertools.groupby(range(len(ipus)), ipus.__getitem__)]
    stages = [Stage(n, len(runs), ipu, range(parts[0], parts[-1] + 1)) for n, (ipu, parts) in enumerate(runs)]

    location = options.TensorLocations.toDict().get("location_optimizer", {})
    pipelined = options.execution_strategy._is_pipeline
    setting = Setting(
        _CHIP,
        options.Training.gradient_accumulation,
        optimizer_storage(optimizer),
        off_chip=not location.get("onChip", True),
        shards=options.replication_factor if location.get("useReplicatedTensorSharding") else 1,
        proportions=options.available_memory_proportion,
        schedule="grouped" if pipelined else "sequential",
        recomputes=bool(options._Popart.options.get("autoRecomputation", pipelined)),
    )
    return Estimator(survey, setting).estimate(stages)
