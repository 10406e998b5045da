"""Packing: the texts of a micro batch share a few rows, without seeing each other.

A micro batch has the same texts as it would have unpacked, so a run's steps and losses do not change.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from ipu_core.config import InputError
from ipu_core.data.order import training_rows
from ipu_core.interfaces import Data
from ipu_core.models.structure import is_transformers
from ipu_core.models.text import PACKABLE, can_pack

from .base import TaskSettings

_CELLS_AT_ONCE = 2**20


class Shape(NamedTuple):
    rows: int  # Of a micro batch.
    most: int  # Texts in a row.


class Packed(NamedTuple):
    inputs: dict[str, Tensor]  # As `text_logits` takes them.
    owners: Tensor  # For each place, the number of its text in the batch, or -1.
    rows: Tensor  # For each text, its row in its micro batch,
    starts: Tensor  # and where in that row it starts.

    def moved(self, values: Tensor, fill: int) -> Tensor:
        """From a value for each token of the unpacked batch."""
        return values[self.owners, self.inputs["position_ids"]].masked_fill(self.owners < 0, fill)


class Packing:
    """An IPU compiles for one shape. So this packs the whole run ahead, to find the fewest rows that always do."""

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings) -> None:
        texts, self._settings = data.texts(), settings
        self._wanted = texts.packing if texts else False
        kind = model.config.model_type if is_transformers(model) else None  # type: ignore[union-attr]
        self._is_tested = can_pack(kind)  # type: ignore[arg-type]
        splits = texts.corpus.splits if self._wanted else {}
        self._lengths = {name: each.lengths for name, each in splits.items() if each.lengths is not None}
        self._width = texts.encoding.length if texts else 0
        self.shape: Callable[[int, bool], Shape | None] = functools.lru_cache(None)(self._shape)
        if self._wanted is True and self._lengths and not self._is_tested:
            raise InputError(
                f"data.packing=true, but {kind or type(model).__name__} is not known to keep packed texts apart. "
                f"These are: {', '.join(PACKABLE)}."
            )

    def note(self) -> str:
        count = self._settings.batching.micro_batch
        shape = self.shape(count, True)
        if shape:
            return f"the {count} texts of a micro batch are packed into {shape.rows} row{'s' * (shape.rows > 1)}"
        if self._wanted and self._lengths:
            return f"not packed: {'no row would be saved' if self._is_tested else 'this model is not tested for it'}"
        return "not packed: the rows are full already" if self._wanted is True else ""

    def pack(self, inputs: Mapping[str, Tensor], micro_batch: int, shape: Shape) -> Packed:
        lengths = inputs["attention_mask"].sum(dim=1).numpy()
        rows, starts, segments = (each.ravel() for each in _first_fit(lengths.reshape(-1, micro_batch), self._width))
        assert rows.max() < shape.rows
        texts, places = np.nonzero(np.arange(self._width) < lengths[:, None])
        targets = (texts // micro_batch * shape.rows + rows[texts], starts[texts] + places)

        def spread(values: np.ndarray, fill: int = 0) -> Tensor:
            packed = np.full((len(lengths) // micro_batch * shape.rows, self._width), fill, np.int64)
            packed[targets] = values
            return torch.from_numpy(packed)

        moved = {name: spread(inputs[name].numpy()[texts, places]) for name in inputs if name != "attention_mask"}
        moved.update(segments=spread(segments[texts]), position_ids=spread(places))
        return Packed(moved, spread(texts, -1), torch.from_numpy(rows), torch.from_numpy(starts))

    def _shape(self, micro_batch: int, training: bool) -> Shape | None:
        """None if the texts are to stay in their own rows."""
        if not self._is_tested or not self._lengths or (training and "train" not in self._lengths):
            return None
        batching, rows, most = self._settings.batching, 0, 0
        if training:
            lengths, seed = self._lengths["train"], self._settings.seed
            passes: Any = (lengths[training_rows(len(lengths), seed, epoch)] for epoch in range(batching.epochs))
        else:
            scored = (each for name, each in self._lengths.items() if name != "train")
            passes = (np.resize(each, len(each) + -len(each) % batching.evaluation_batch) for each in scored)
        step = max(1, _CELLS_AT_ONCE // micro_batch)
        for order in passes:
            batches = order[: len(order) // micro_batch * micro_batch].reshape(-1, micro_batch)
            for first in range(0, len(batches), step):
                chosen, _, segments = _first_fit(batches[first : first + step], self._width)
                rows, most = max(rows, int(chosen.max()) + 1), max(most, int(segments.max()))
        return Shape(rows, most) if rows and (rows < micro_batch or self._wanted is True) else None


def also_on_shapes(arrange: Callable[[Any], Any], batch: Any) -> Any:
    """`arrange(batch)`, even if the batch is the planner's, which has shapes and no values."""
    if not tree_flatten(batch)[0][0].is_meta:
        return arrange(batch)
    arranged = arrange(tree_map(lambda each: torch.zeros(each.shape, dtype=each.dtype), batch))
    return tree_map(lambda each: each.to("meta"), arranged)


def with_segments(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As `text_logits` takes them. A row that is not packed has one text, which its attention mask marks."""
    if "segments" in inputs:
        return dict(inputs)
    mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(inputs["input_ids"])
    return {**inputs, "segments": mask}


def _first_fit(lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (micro batches, texts): each text's row, its start there, and its number there from 1. Longest first."""
    every = np.arange(len(lengths))
    rows, starts, segments, used, held = np.zeros((5, *lengths.shape), np.int64)
    opened = 1
    for texts in np.argsort(-lengths, axis=1, kind="stable").T:
        length = lengths[every, texts]
        row = (used[:, :opened] + length[:, None] <= width).argmax(axis=1)
        held[every, row] += 1
        rows[every, texts], starts[every, texts], segments[every, texts] = row, used[every, row], held[every, row]
        used[every, row] += length
        opened = max(opened, int(row.max()) + 2)
    return rows, starts, segments
