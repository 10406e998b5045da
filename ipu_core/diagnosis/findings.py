"""A saved run's diagnosis, from its weights and data to the table of layers and the advice."""

from __future__ import annotations

import contextlib
import logging
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch
from torch.utils._pytree import tree_map

from ipu_core import backend
from ipu_core.assembly.components import build_data
from ipu_core.assembly.footprint import check_footprint
from ipu_core.assembly.network import build_network
from ipu_core.assembly.precision import FIRST_AUTOMATIC_SCALE
from ipu_core.backend import Rounding
from ipu_core.config import Config, InputError
from ipu_core.config.schema import TENSORFLOW
from ipu_core.inference.inputs import with_fitted
from ipu_core.interfaces import Data
from ipu_core.runs.saved import SavedRun, recorded_fingerprint, weights_at
from ipu_core.runs.tensor_files import read_tensors

from .replay import Bench, Compiled, Measured, Weights
from .search import MOST_COMPILATIONS, Outcome, Search, default_tolerance, holding, saturates, suspects

WHOLE_MODEL = "(model)"
_START = "the first weights"


class Diagnosis(NamedTuple):
    result: dict[str, Any]  # What `--json` prints.
    roundings: list[Rounding]  # For the pictures.


def diagnose(
    run: SavedRun, config: Config, saved: tuple[Weights, Path] | None, batches: int, tolerance: float | None
) -> Diagnosis:
    """`saved` has the checkpoint's weights and their source, if the run got as far as one."""
    backend.select("cpu")
    data, notes = with_fitted(build_data(config), run), []
    if recorded_fingerprint(run.summary) not in (None, recorded_fingerprint(data.describe())):
        notes.append("The data is not the same as in the run.")
    if config.trainer.target == TENSORFLOW:
        notes.append("The replay uses the PyTorch version of the TensorFlow model.")
    check_footprint(config, data, on_cpu=True, training=True)
    starts = _starting_points(config, data, saved, notes)
    bench = Bench(
        config, data, _batches(config, data, batches), _steps(run) if saved else 0, next(iter(starts.values()))
    )
    sources = [source for source, weights in starts.items() if bench.add(weights)]
    notes += [f"With {each}, even float32's gradients are not finite." for each in starts if each not in sources]

    with _without_repeated_warnings():
        compiled, loss_scale = Compiled(bench, config.precision), _loss_scale(run, config, has_trained=bool(saved))
        first = Outcome((), loss_scale, compiled.measure(loss_scale, exponents=True))
        tolerance = tolerance or default_tolerance(first.roundings)
        search = Search(bench, compiled, first, tolerance)
        mended = search.least_change()
    overrides: list[str] = []
    if not sources:  # There is nothing to compare with, but the counts may still show where it begins.
        shown = Measured(compiled.run(bench.first_weights, loss_scale, exponents=True).roundings, {}, {})
        advice = ["The fault is not one of precision: look at the model, the loss and the data."]
    else:
        shown = first.measured[0]
        advice, overrides = _advice(run, config, search, first, mended, sources)
    result = {
        "run": str(run.path),
        "weights": (sources or list(starts))[0],
        "checked_with": sources,
        "batches": batches,
        "micro_batch": config.ipu.micro_batch,
        "loss_scale": loss_scale,
        "tolerance": tolerance,
        "layers": list(_layers(bench.modules, shown)),
        "worst_error": first.error if sources else None,
        "worst_error_after": mended.error if mended and sources else None,
        "notes": notes,
        "advice": advice,
        "overrides": overrides,
    }
    return Diagnosis(result, shown.roundings)


def _starting_points(
    config: Config, data: Data, saved: tuple[Weights, Path] | None, notes: list[str]
) -> dict[str, Weights]:
    """The advice is for a new run, so it must also hold for the first weights, before any format has rounded them."""

    def built(weights: Weights | None) -> Weights:
        return build_network(config.model, config.seed, data, weights, config=config).model.state_dict()

    found = {str(saved[1]): built(saved[0])} if saved else {}
    if saved and config.precision.loss_scale == "auto":  # Its scale has moved since.
        return found
    try:
        found[_START] = built(read_tensors(weights_at(Path(config.weights_from))[0]) if config.weights_from else None)
    except InputError as error:
        if not saved:
            raise
        notes.append(f"The run's initial weights could not be rebuilt, so they are not replayed. {error}")
    return found


def _batches(config: Config, data: Data, count: int) -> list[Any]:
    """The first epoch's first micro batches."""
    size = config.ipu.micro_batch
    rows = np.resize(data.training_rows(config.seed, 0)[: count * size], count * size)
    with contextlib.closing(data.batches("train", rows, size, (config.seed, 0))) as batches:
        return [tree_map(lambda each: torch.as_tensor(each).clone(), batch) for batch in batches]


def _steps(run: SavedRun) -> int:
    steps = run.summary.get("steps")
    return max(0, steps - 1) if type(steps) is int else 0


def _loss_scale(run: SavedRun, config: Config, has_trained: bool) -> float:
    if config.precision.loss_scale != "auto":
        return float(config.precision.loss_scale)
    last = run.summary.get("loss_scale")
    return float(last) if has_trained and isinstance(last, (int, float)) and last > 0 else FIRST_AUTOMATIC_SCALE


@contextlib.contextmanager
def _without_repeated_warnings() -> Iterator[None]:
    """Each compilation would give those that the first gave."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _layers(modules: Sequence[str], measured: Measured) -> Iterator[dict[str, Any]]:
    """Each module that ran or has weights. Its shares are of its own operations, without its children's."""
    by_module = defaultdict(list)
    for rounding in measured.roundings:
        by_module[rounding.module].append(rounding)
    for name in modules:
        own = by_module[name]
        if not (own or name in measured.output_errors or name in measured.gradient_errors):
            continue
        passes = {"forward": [each for each in own if each.kind != "gradients"]}
        passes["backward"] = [each for each in own if each.kind == "gradients"]
        yield {
            "name": name or WHOLE_MODEL,
            "formats": list(dict.fromkeys(each.format.name for each in own)),
            **_shares(own),
            **{direction: _shares(roundings) for direction, roundings in passes.items()},
            "output_error": measured.output_errors.get(name),
            "has_gradient": name in measured.gradient_errors,
            "gradient_error": measured.gradient_errors.get(name, 0.0),
        }


def _shares(roundings: Sequence[Rounding]) -> dict[str, float]:
    seen = max(1, sum(each.tally.seen for each in roundings))
    return {name: sum(getattr(each.tally, name) for each in roundings) / seen for name in ("saturated", "flushed")}


def _advice(
    run: SavedRun, config: Config, search: Search, first: Outcome, mended: Outcome | None, sources: list[str]
) -> tuple[list[str], list[str]]:
    """Sentences, and the overrides that they speak of."""
    if search.passes(first):
        state = f"no weight gradient is off by more than {first.error:.1%}, and nothing overflows"
        lines = [f"Nothing to change: {state}." if first.roundings else "Nothing is rounded in float32."]
        if run.summary.get("status") == "diverged":
            lines.append("The run diverged after this point. Try a lower optimizer.lr, a warm-up, or precision=fp32.")
        return lines, []
    lines = [f"The worst weight gradient is off by {_percent(first.error)}.", *_first_harm(first)]
    if sources[1:] == [_START] and search.passes(first._replace(measured=first.measured[1:])):
        lines.append(
            "With the first weights all is well, so this came with training. A lower optimizer.lr may avoid it."
        )
    if mended is None:
        return [*lines, "Not even float32 throughout mends it. Does the model itself cast to half?"], []
    changes, overrides = [], []
    if mended.loss_scale != first.loss_scale:
        scale = int(mended.loss_scale) if mended.loss_scale >= 1 else mended.loss_scale
        changes.append(f"set the loss scale to {scale}")
        overrides.append(f"precision.loss_scale={scale}")
    if mended.held:
        layers = holding(config.precision, mended.held).layers or {}
        changes.append(f"hold {', '.join(mended.held) or 'the whole model'} in float32")
        overrides.append(f"+precision.layers={{{','.join(f'{key}:{name}' for key, name in layers.items())}}}")
        overrides += ["trainer=poptorch"] if config.trainer.target == TENSORFLOW else []
    lines.append(f"To mend it, {' and '.join(changes)}. In a replay, the worst is then {_percent(mended.error)}.")
    if not search.is_complete:
        lines.append(f"Fewer layers may do: the search stopped at {MOST_COMPILATIONS} compilations.")
    return lines, overrides


def _first_harm(outcome: Outcome) -> Iterator[str]:
    for name in suspects(outcome)[:1]:
        own = [each for each in outcome.roundings if each.module == name]
        harmed = [each for each in own if saturates(each) or each.error >= max(each.error for each in own) / 2]
        first = min(harmed, key=lambda each: each.kind == "gradients")
        underflows = first.tally.flushed > first.tally.seen / 4 and not first.format.block
        harm = "overflow" if saturates(first) else "underflow" if underflows else "lose the most to rounding"
        yield f"It begins in {name}, whose {first.kind} {harm} in {first.format.name}."


def _percent(share: float) -> str:
    return f"{share:,.1%}" if math.isfinite(share) else "an amount that is not finite"
