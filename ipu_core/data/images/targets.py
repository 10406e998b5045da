"""From what a folder's name or a CSV file's cell says to each image's class, labels or number."""

from __future__ import annotations

import re
from typing import Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.data.classes import join_spellings, settle_classes
from ipu_core.data.tables.column import Column
from ipu_core.data.tables.numbers import parse_numbers
from ipu_core.data.tables.targets import Targets, check_training_targets, read_targets, several_labels_warning

from .layout import Sample

_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")
_MOST_FRACTIONS = 20  # More of them are unlikely to be classes.


def class_targets(samples: Sequence[Sample], given: Sequence[str], source: str) -> Targets:
    spellings, warnings = join_spellings({each.label for each in samples}, given)
    names = {split: [spellings[x.label] for x in samples if x.split == split] for split in ("train", "val", "test")}
    hints = [] if given or not samples[0].place else hints_of_another_task(sorted(set(spellings.values())))
    try:
        classes = settle_classes(names["train"], names["val"], given, source, names["test"])
    except InputError as error:
        raise InputError(*error.problems, *hints) from error
    numbers = {name: number for number, name in enumerate(classes)}
    values = np.array([numbers[spellings[each.label]] for each in samples], np.int64)
    return Targets("class", values, classes, [*warnings, *hints])


def hints_of_another_task(classes: Sequence[str]) -> list[str]:
    if len(classes) > _MOST_FRACTIONS and sum(bool(_FRACTION.fullmatch(name)) for name in classes) > len(classes) / 2:
        return [f"Warning: each of {len(classes):,} numbers is taken for a class. To predict one, use task=regression"]
    return several_labels_warning(classes)


def cell_targets(
    samples: Sequence[Sample], heading: str, kind: str, given: Sequence[str], separator: str | None, decimal: str | None
) -> Targets:
    """Several labels or a number, by the rules of a table's column. `samples` has those of the test split last."""

    def column(count: int) -> Column:
        return Column.of(heading, (each.label for each in samples[:count]), lambda row: samples[row].place)

    cells, before_test = column(len(samples)), sum(each.split != "test" for each in samples)
    if kind == "number":
        return read_targets(cells, kind, given, numbers=parse_numbers(cells, lambda written: decimal))
    targets = read_targets(column(before_test), kind, given, separator)
    targets.warnings.extend([] if given else several_labels_warning(targets.classes))  # The wrong separator.
    if before_test == len(samples):
        return targets
    # The test split has no say in the model's outputs.
    return targets._replace(values=read_targets(cells, kind, targets.classes, separator).values)


def check_variety(targets: Targets, samples: Sequence[Sample], heading: str, in_training: np.ndarray) -> None:
    """Refuses training images that all have the same labels or number."""
    cells = Column.of(heading, (each.label for each in samples), lambda row: samples[row].place)
    check_training_targets(targets, cells, {"train": np.flatnonzero(in_training)}, given=True)
