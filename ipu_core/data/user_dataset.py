"""A user's own Datasets or DataLoaders, as a run's data."""

from __future__ import annotations

from typing import Any, Collection, Generator, Sequence

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ipu_core.config import InputError
from ipu_core.image_sizes import simplest
from ipu_core.interfaces import Data, Draw
from ipu_core.lightning_objects import package_of

from .fingerprint import digest
from .order import StreamRows
from .user_loaders import taken_apart
from .user_split import UserSplit


class UserData(Data):
    """Samples reach the task as they are. `owner` is the DataModule or LightningModule that gave the loaders."""

    def __init__(
        self,
        train: Any,
        val: Any,
        source: str,
        test: Any = None,
        micro_batch: int = 1,
        seed: int = 0,
        owner: Any = None,
    ) -> None:
        parts, self._notes = taken_apart({"training": train, "validation": val, "test": test}, micro_batch)
        if "training" not in parts:
            raise InputError("The training data has no samples.")
        # What is scored does not depend on the seed.
        splits = {name: UserSplit(x, name, micro_batch, seed if name == "training" else 0) for name, x in parts.items()}
        self.train, self.val, self.test = splits["training"], splits.get("validation", ()), splits.get("test")
        self._scored = [each for each in splits.values() if each is not self.train]
        self.source = source
        self.is_in_order = not self.train.shuffles and self.train.sampled is None
        self.datamodule = owner if package_of(type(owner), "LightningDataModule") else None
        self._is_the_models = owner is not None and self.datamodule is None
        self.classes = _class_names(_stated(self.train.dataset, "classes")) or _classes_of(self.datamodule)
        for split in self._scored:
            classes = _class_names(_stated(split.dataset, "classes")) or self.classes
            if classes != self.classes:
                raise InputError(f"The training data's classes are {self.classes}, but the {split.name}'s {classes}.")

    def __getstate__(self) -> dict[str, Any]:
        """The process that loads has no use for the DataModule, which may not pickle."""
        return {**vars(self), "datamodule": None}

    def training_rows(self, seed: int, epoch: int) -> Any:
        if self.train.stream is not None:
            return StreamRows(0, len(self.train))
        if self.train.sampled is not None:
            self.train.sampled.indices(epoch)  # Here, since a loading process would forget the sampler's state.
        return super().training_rows(seed, epoch) if self.train.shuffles else np.arange(len(self.train))

    def batches(self, split: str, rows: np.ndarray, size: int, draw: Draw | None) -> Generator[Any, None, None]:
        for start in range(0, len(rows), size):
            yield getattr(self, split).batch(rows[start : start + size].tolist(), draw)

    def example(self, split: str) -> Any:
        return (getattr(self, split) or self.train).first

    def targets(self, split: str) -> np.ndarray:
        samples = getattr(self, split)
        if samples is self.train and samples.stream is not None:
            raise InputError(
                "The task would count every training target, but a stream has no end. Give a list of weights."
            )
        batches = self.batches(split, np.arange(len(samples)), samples.at_once, None)
        return np.concatenate([np.asarray(batch[1]) for batch in batches])

    def expect_labels(self, count: int | None) -> None:
        for split in (self.train, *self._scored):
            split.stack_lists_of_numbers()
            split.class_count = count

    def check(self) -> None:
        if self.train.collate:
            self.train.check(is_whole=False)
        for split in self._scored:
            split.check(is_whole=True)

    def describe(self) -> dict[str, Any]:
        fingerprint = digest([each.fingerprint for each in (self.train, self.val) if each])
        # The generators were seeded before the data was made, so another seed may give another fingerprint.
        record = {"fingerprint": fingerprint, "may_follow_seed": True}
        return {"data": {**record, "test_fingerprint": self.test.fingerprint} if self.test else record}

    def plan_notes(self) -> Sequence[str]:
        if self.train.stream is not None:
            return [*self._notes, "the stream is read in its own order, and starts again if it runs out"]
        return self._notes

    def target_scale(self) -> tuple[float, float]:
        """A user's targets stay as they are, so that the model's outputs are in their units."""
        return 0.0, 1.0

    def model_arguments(self, configured: Collection[str]) -> dict[str, Any]:
        if self._is_the_models:  # It was built without them, and must be built the same again.
            return {}
        known: dict[str, Any] = {"classes": len(self.classes)} if self.classes else {}
        inputs = self.train.first[0] if isinstance(self.train.first, tuple) else None
        is_image = isinstance(inputs, Tensor) and inputs.dim() == 4
        if inputs is not None and is_image and inputs.is_floating_point():
            known.update(channels=inputs.shape[1], image_size=simplest(inputs.shape[2:]))
        known.update(_stated(self.train.dataset, "model_arguments") or {})
        return {name: value for name, value in known.items() if name not in configured}


def _stated(dataset: Any, name: str) -> Any:
    """What `random_split` gives hides the attributes of the whole."""
    while isinstance(dataset, Subset) and not hasattr(dataset, name):
        dataset = dataset.dataset
    return getattr(dataset, name, None)


def _class_names(classes: Any) -> list[str]:
    names = () if classes is None else range(classes) if isinstance(classes, (int, np.integer)) else classes
    return [str(name) for name in names]


def _classes_of(owner: Any) -> list[str]:
    """Lightning's DataModules often have `num_classes`, where 1 stands for a single logit."""
    names = _class_names(getattr(owner, "classes", None)) or _class_names(getattr(owner, "num_classes", None))
    return names if len(names) > 1 else []
