"""The inputs of a run on a table: its numbers and the codes of its categories, which an `Encoder` takes."""

from __future__ import annotations

import functools
import json
from typing import Collection, Iterator

import numpy as np
from torch import nn

from ipu_core.config import Config, InputError
from ipu_core.data.tables import require_pyarrow
from ipu_core.data.tables.dataset import TableData
from ipu_core.data.tables.encoding import UNKNOWN, Encoding

from .inputs import Batch, Inputs, OnError, Request, ScoredData
from .table_scoring import scored_table, warn_of_unfamiliar

_LARGEST_BATCH = 1024
_BATCH_VALUES = 2**22


class TableInputs(Inputs):
    noun, options, writes_csv = "rows", ("decimal",), True

    @functools.cached_property
    def data(self) -> TableData:
        return TableData(Encoding.saved_in(self.run.path), str(self.run.path), {})

    def noise(self, count: int) -> dict[str, np.ndarray]:
        encoding, random = self.data.encoding, np.random.RandomState(count)
        numbers = np.array([random.normal(each.mean, each.deviation, count) for each in encoding.numbers])
        numbers.reshape(-1)[1::7] = np.nan
        codes = np.array([random.randint(UNKNOWN, len(each.values), count) for each in encoding.categories], np.int64)
        return _by_name(numbers.T.copy(), codes.T.copy())

    def encoder(self) -> nn.Module:
        return self.data.encoder

    def read(self, request: Request, on_error: OnError) -> Iterator[Batch]:
        require_pyarrow()
        return self._files(request, on_error)

    def metadata(self) -> dict[str, str]:
        encoding = self.data.encoding
        return {
            "numbers": json.dumps([each.name for each in encoding.numbers]),
            "categories": json.dumps({each.name: list(each.values) for each in encoding.categories}),
            "instructions": (
                "Give the columns that `numbers` lists as float64, with NaN for a missing cell. For each column in "
                f"`categories`, give the cell's index in its list, or {UNKNOWN} if it is not there. A missing cell "
                'is "". The graph standardises and encodes them.'
            ),
        }

    def scored(self, config: Config, keys: Collection[str], is_chosen: bool, split: str) -> ScoredData:
        return scored_table(self.run, self.config, self.data.encoding, config, set(keys), split)

    def _files(self, request: Request, on_error: OnError) -> Iterator[Batch]:
        for path in request.paths:
            for each in self._file(path, request):
                if isinstance(each, InputError):
                    on_error(each)
                else:
                    yield each

    def _file(self, path: str, request: Request) -> Iterator[Batch | InputError]:
        from ipu_core.data.tables.files import TableFile

        encoding, key = self.data.encoding, {"file": path} if len(request.paths) > 1 else {}
        size = min(max(_BATCH_VALUES // max(encoding.width, len(encoding.classes)), 1), _LARGEST_BATCH)
        done, unfamiliar = 0, np.zeros(len(encoding.names), np.int64)
        try:
            file = TableFile(path, encoding.names, request.decimal, encoding.decimal_commas)
            file.require(encoding.names, "which the model takes")
            for rows in file.batches():
                refused: list[tuple[InputError, np.ndarray]] = []
                cells, usable = encoding.read(rows, refused), np.ones(len(rows), bool)
                for error, marked in refused:
                    usable &= ~marked
                    yield error
                unfamiliar += encoding.unfamiliar(cells)[:, usable].sum(axis=1)
                kept = np.flatnonzero(usable)
                for chosen in (kept[start : start + size] for start in range(0, len(kept), size)):
                    keys = [{**key, "row": row} for row in (done + chosen).tolist()]
                    yield Batch(keys, _by_name(*cells.take(chosen)), lambda row: rows.place(chosen[row]))  # noqa: B023
                done += len(rows)
            if not done:
                raise InputError(f"{file.name} has headings, but there are no rows below them.")
            warn_of_unfamiliar(encoding, unfamiliar, file.name)
        except InputError as error:
            yield error


def _by_name(numbers: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array for name, array in (("numbers", numbers), ("categories", categories)) if array.size}
