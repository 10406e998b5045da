"""What a trainer, a data source and a callback each promise. `tasks.base.Task` and `formats.Format` are the others.

This module imports no ML framework, since the processes that decode images load it.
"""

from __future__ import annotations

import abc
import functools
import types
from typing import TYPE_CHECKING, Any, Collection, Generator, Mapping, NamedTuple, Protocol, Sequence, Tuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from ipu_core.planner import Layout
    from ipu_core.training.loop import Loop

Draw = Tuple[int, int]  # The seed and the epoch, from which training's random augmentation follows.


def shuffled_rows(samples: int, seed: int, epoch: int) -> np.ndarray:
    import numpy as np

    # RandomState's stream is frozen across NumPy versions, and Generator's is not.
    return np.random.RandomState([seed, epoch]).permutation(samples)


class CallResult(NamedTuple):
    """What one call of the device reports. A call makes `ipu.device_iterations` steps."""

    rate: float
    metrics: Mapping[str, np.ndarray]  # "loss" and any others, for each micro batch.
    rounding: Sequence[dict[str, float]]  # For each step, what float16 did. Empty in float32 and on the SDK.
    runtime: Mapping[str, Any]  # What decides the bits beyond the config, such as the number of threads.
    values: Mapping[str, float] = types.MappingProxyType({})  # From the host, for the call's last line.


class FloatingPointTrap(Exception):
    """A trainer raises this when `precision.exceptions` has halted the device."""


class Trainer(Protocol):
    """Built from the config, the data, the run's `Steps`, and any weights to start from."""

    model: nn.Module  # The plain PyTorch model, under whose names the weights are saved.
    layout: Layout
    notes: Mapping[str, str]  # Rows for the plan, by heading.
    resumes_at_evaluation: bool  # Whether `fit` can begin with the evaluation that a stop cut short.

    def fit(self, loop: Loop) -> None:
        """Train and evaluate until the loop is finished, and report each call and evaluation to it."""

    def evaluate(self, split: str = "val") -> dict[str, Any]:
        """Score the model as it is: `SPLIT_NAME` for each metric, and `SPLIT_samples`, which may be 0.

        Any other number in a validation's results is a score too, under its own name.
        """

    def average_weights(self, decay: float) -> None:
        """After a call, move the average towards the weights. From the first on, it is what is scored and saved."""

    def take_weights(self, weights: Mapping[str, Tensor] | None) -> None:
        """Once `fit` is over, go back to these, as a new trainer would hold them. Other processes give None."""

    def weights(self) -> Mapping[str, Tensor]:
        """The model's `state_dict`, or its average. These may be views, so write them before training goes on."""

    def state_dict(self) -> Mapping[str, Tensor]:
        """All that a resume needs beside the weights. Every process must ask for it."""

    def load_state_dict(self, state: dict[str, Tensor], runtime: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, and from the last call's `runtime`."""


class Data(abc.ABC):
    """The splits "train" and "val", and perhaps "test", whose samples are read by row number."""

    source: str  # Where it came from, for the plan.
    classes: Sequence[str]  # Empty if it names none.
    train: Any  # Each split has a length.
    val: Any
    test: Any = None  # Scored once, when a run finishes.
    target_kind: str | None = None  # That of the task for which it was read, if that made a difference.
    is_in_order = False  # Whether every epoch reads the training split from first to last.
    datamodule: Any = None  # The LightningDataModule that it came from, already set up.

    @abc.abstractmethod
    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Generator[Any, None, None]:
        """One batch for each `size` of `rows`: arrays or tensors, in tuples and dicts. Evaluation has no `draw`."""

    def training_rows(self, seed: int, epoch: int) -> np.ndarray:
        """An epoch's order. Steps, micro batches and replicas take consecutive runs of it."""
        return shuffled_rows(len(self.train), seed, epoch)

    def example(self, split: str) -> Any:
        """A batch of one, for its shapes and dtypes."""
        import numpy as np

        return next(self.batches(split, np.arange(1), 1, None))

    def targets(self, split: str) -> np.ndarray:
        """The second part of every sample."""
        import numpy as np

        rows = np.arange(len(getattr(self, split)))
        return np.concatenate([np.asarray(batch[1]) for batch in self.batches(split, rows, 1, None)])

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """What a task has taken from the training split. The summary keeps it, and a reopened run puts it back."""
        return {}

    def target_scale(self) -> tuple[float, float]:
        """The mean and deviation by which a regression's targets are standardised."""
        if "target_scale" not in self.fitted:
            values = self.targets("train").astype(float)
            self.fitted["target_scale"] = [float(values.mean()), float(values.std()) or 1.0]
        mean, deviation = self.fitted["target_scale"]
        return mean, deviation

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        """What to offer to the model's constructor. `configured` names the arguments that its config sets."""
        return {"classes": len(self.classes)} if self.classes and "classes" not in configured else {}

    def describe(self) -> dict[str, Any]:
        """Entries for the run's summary. A resume compares the "fingerprint" in its "data"."""
        return {}

    def files(self) -> Mapping[str, bytes]:
        """What a new run's folder must hold for it to be reopened, by relative path."""
        return {}

    def plan_notes(self) -> Sequence[str]:
        return ()

    def images(self) -> Any:
        """This data as `ImageData`, or None. Normalising pixels, TensorFlow and `predict` need that."""
        return None

    def texts(self) -> Any:
        """This data as `TextData`, or None. Packing and masking need that."""
        return None

    def loading_ahead(self, draw: Draw) -> Data | None:
        """For `ipu.async_loading`: a copy that has workers of its own, or None to use PopTorch's."""
        return None

    def expect_labels(self, count: int | None) -> None:  # noqa: B027
        """A classifier says that samples are (input, class number) and, once it knows, how many classes there are."""

    def check(self) -> None:  # noqa: B027
        """Raise `InputError` for what would otherwise be found only after an epoch of training."""


class Callback:
    """Told of a run's events, in every process. It may call `loop.request_save()` and `loop.request_stop()`.

    A line is one step's entry in metrics.jsonl.
    """

    def on_start(self, loop: Loop) -> None:
        """The run is about to start, or to go on from `loop.step`."""

    def on_call_end(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        """The device has made these steps."""

    def on_evaluation_start(self, loop: Loop) -> None:
        """An epoch has ended, `evaluation.every_steps` have passed, or a stop was requested."""

    def on_evaluation_batch(self, loop: Loop) -> None:
        """A validation batch is about to run."""

    def on_evaluation_end(self, loop: Loop, scores: Mapping[str, float]) -> None:
        """`scores` has `val_NAME` for each metric, and any others that a LightningModule has logged."""

    def on_metrics(self, loop: Loop, lines: Sequence[Mapping[str, Any]]) -> None:
        """These lines are complete: that of an evaluated step now has its scores."""

    def on_save(self, loop: Loop, progress: Mapping[str, Any]) -> None:
        """A checkpoint is being written, with this as its checkpoint.json."""

    def on_end(self, loop: Loop, summary: Mapping[str, Any]) -> None:
        """The run has ended, in whatever way. `summary` is its summary.json, and is empty beyond the first process."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint, as values that JSON can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On a resume, before `on_start`."""
