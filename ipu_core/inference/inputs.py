"""What evaluate, predict and export need of a kind of data. `kinds.py` has the class for each."""

from __future__ import annotations

import functools
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

import numpy as np
from torch import nn

from ipu_core.assembly.components import build_data
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import DATA_TARGETS
from ipu_core.data.notes import some
from ipu_core.interfaces import Data
from ipu_core.runs.folder import SUMMARY
from ipu_core.runs.saved import SavedRun, recorded_fingerprint

OnError = Callable[[InputError], None]


class Request(NamedTuple):
    """What to predict for. Each field is named as its option is."""

    paths: Sequence[str]
    top: int | None = None
    decimal: str | None = None
    text: Sequence[str] | None = None
    text_pair: Sequence[str] | None = None


class Batch(NamedTuple):
    keys: Sequence[dict[str, Any]]  # What each sample's result starts with, such as its "file".
    arrays: dict[str, np.ndarray]  # As `Inputs.noise` has them.
    place: Callable[[int], str]  # Names a sample in a message.
    finish: Callable[[int, dict[str, Any]], dict[str, Any]] | None = None  # Puts a sample's answer in its own terms.


class ScoredData(NamedTuple):
    data: Data
    is_own: bool  # Whether it is that of the run's recorded scores, as far as can be told.


class Inputs:
    """A saved run's inputs. As it stands, this is for a user's Dataset, which can be scored but not imitated."""

    noun = "samples"
    options: Collection[str] = ()  # The fields of a `Request` that it reads, beside `paths`.
    writes_csv = False  # Otherwise `predict` prints lines of tab-separated cells.

    def __init__(self, run: SavedRun, config: Config) -> None:
        self.run, self.config = run, config

    @functools.cached_property
    def data(self) -> Data:
        """Enough to build the model and its task. Our own kinds take it from the run's folder, with no samples."""
        return build_data(self.config)

    def noise(self, count: int) -> dict[str, np.ndarray]:
        """Samples to try the model on. Their names, dtypes and shapes are those of an export's inputs."""
        raise InputError(
            f"predict and export cannot prepare inputs as {self.config.data.target} does. In Python, "
            "ipu_core.load(RUN, trust_code=True).model() gives the trained model, to call or to export yourself."
        )

    def encoder(self) -> nn.Module:
        """Takes those arrays by name, and gives what `Task.predictions` takes. An export holds it."""
        raise NotImplementedError

    def read(self, request: Request, on_error: OnError) -> Iterator[Batch]:
        """One batch at a time. What cannot be used goes to `on_error`, and the rest goes on."""
        raise NotImplementedError

    def metadata(self) -> dict[str, str]:
        """For an export: all that another program needs to make its inputs."""
        return {}

    def scored(self, config: Config, keys: Collection[str], is_chosen: bool, split: str) -> ScoredData:
        """The data of `config`, seen as the run saw its own.

        `keys` are those of `data` that were overridden. `is_chosen` says that they ask for other samples.
        """
        own = self.config.data.target
        if config.data.target != own and config.data.target in DATA_TARGETS:
            raise InputError(
                f"The run's inputs were prepared by {own}, and {config.data.target} cannot prepare them in the same "
                "way. Evaluate on a Dataset of your own."
            )
        data, classes = build_data(config), class_names(self.run)
        if list(data.classes) != classes:
            raise InputError(f"The data's classes are {some(data.classes)}, but the run's {some(classes)}.")
        recorded = recorded_fingerprint(self.run.summary)
        is_own = recorded_fingerprint(data.describe()) == recorded if recorded else config.data == self.config.data
        return ScoredData(data, is_own)


def class_names(run: SavedRun) -> list[str]:
    classes = run.summary.get("classes")
    if not isinstance(classes, list) or not all(isinstance(name, str) for name in classes):
        raise InputError(f"{run.path / SUMMARY} does not name the classes. `ipu-core resume` writes it anew.")
    return classes


def with_fitted(data: Data, run: SavedRun) -> Data:
    """With what the run's task took from its training split, which this data may lack."""
    fitted = run.summary.get("fitted", {})
    if not isinstance(fitted, dict) or "classes" not in run.summary:
        raise InputError(f"{run.path / SUMMARY} is missing or damaged. `ipu-core resume` writes it anew.")
    data.fitted.update(fitted)
    return data


def moved(error: InputError) -> InputError:
    """For an error in reading the run's own data."""
    return InputError(
        *error.problems, "That is the run's own data. If it has moved, give data.root, and any val_file and test_file."
    )
