"""What a run of segments keeps alive, when its backward pass follows straight on its forward pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .survey import Survey


class Stretch(NamedTuple):
    peak_bytes: int
    inputs: np.ndarray  # The places that its forward pass takes from outside.
    saved: np.ndarray  # The places that both of its passes use.
    has_backward: bool


class Liveness:
    def __init__(self, survey: Survey) -> None:
        self._sizes = np.array(survey.sizes, np.int64)
        uses = [
            (time, place, operation.segment, operation.backward, place in operation.makes)
            for time, operation in enumerate(survey.operations)
            for place in (*operation.reads, *operation.makes)
            if survey.sizes[place]
        ]
        self._uses = np.array(uses, np.int64).reshape(-1, 5).T.copy()
        self._stretches: dict[range, Stretch] = {}

    def bytes_of(self, places: list[np.ndarray]) -> int:
        """A place that is in several lists counts once."""
        return int(self._sizes[np.unique(np.concatenate(places))].sum()) if places else 0

    def stretch(self, segments: range) -> Stretch:
        if segments not in self._stretches:
            inside = (self._uses[2] >= segments.start) & (self._uses[2] < segments.stop)
            times, places, _, backward, makes = self._uses[:, inside]
            distinct, first = np.unique(places, return_index=True)
            last = len(places) - 1 - np.unique(places[::-1], return_index=True)[1]
            changes = np.zeros(times.max(initial=0) + 2, np.int64)
            np.add.at(changes, times[first], self._sizes[distinct])
            np.add.at(changes, times[last] + 1, -self._sizes[distinct])
            in_forward = backward[first] == 0
            inputs, saved = distinct[in_forward & (makes[first] == 0)], distinct[in_forward & (backward[last] == 1)]
            self._stretches[segments] = Stretch(int(changes.cumsum().max()), inputs, saved, bool(backward.any()))
        return self._stretches[segments]
