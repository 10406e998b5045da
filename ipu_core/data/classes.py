"""One list of classes for all splits, matched by name."""

from __future__ import annotations

import collections
import re
from typing import Sequence

from ipu_core.config import InputError

from .notes import some


def settle_classes(train: Sequence[str], val: Sequence[str], given: Sequence[str], source: str) -> list[str]:
    """`train` and `val` hold each sample's class name."""
    classes = list(given) or _found_classes(set(train or val), source)
    repeated = [name for name, count in collections.Counter(classes).items() if count > 1]
    if repeated:
        raise InputError(f"data.classes has {some(repeated)} more than once.")
    spellings = {_loosely(name): name for name in classes}
    for split, names in (("training", train), ("validation", val)):
        unknown = sorted(set(names) - set(classes))
        if unknown:
            hints = (f"{n} (is it {spellings[_loosely(n)]}?)" if _loosely(n) in spellings else n for n in unknown)
            raise InputError(
                f"The {split} images of {source} have classes that are not among "
                f"{'those given' if given else 'the training classes'}: {some(hints, 10)}. "
                f"The classes are {some(classes, 20)}."
            )
    return classes


def _found_classes(names: set[str], source: str) -> list[str]:
    if len(names) < 2:
        raise InputError(
            f"{source} has only one class, {some(names)}. data.root must be the folder that holds the class folders, "
            "or data.csv must give the labels."
        )
    spellings = collections.Counter(map(_loosely, names))
    alike = sorted((name for name in names if spellings[_loosely(name)] > 1), key=lambda name: (_loosely(name), name))
    if alike:
        raise InputError(
            f"{source} has classes whose names are nearly the same: {some(alike, 10)}. Give each class one spelling, "
            "or if they are different classes, list them all in data.classes."
        )
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else sorted(names)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.casefold()).lstrip("0")
