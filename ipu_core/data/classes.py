"""One list of classes for all splits, matched by name."""

from __future__ import annotations

import collections
import functools
import re
import unicodedata
from typing import Callable, Collection, Iterable, Sequence

from ipu_core.config import InputError
from ipu_core.config.printing import printable

from .notes import some

# Invisible, beside Unicode's control and format characters: the grapheme joiner, fillers and variation selectors.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u180b-\u180d\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


@functools.lru_cache(maxsize=2**16)
def as_seen(name: str) -> str:
    """Without invisible characters, and with one plain space for each run of white space."""
    kept = (
        each for each in _INVISIBLE.sub("", name) if each.isspace() or unicodedata.category(each) not in ("Cc", "Cf")
    )
    return " ".join(unicodedata.normalize("NFC", "".join(kept)).split())


def join_spellings(names: Collection[str], given: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Each name's class, and warnings. Names that look the same are one class, unless `given` lists them apart."""
    listed, by_look = set(given), _grouped(given, as_seen)
    classes, warnings = {}, []
    for look, alike in _grouped(names, as_seen).items():
        fits = by_look.get(look, [])
        joined = fits[0] if len(fits) == 1 else printable(look) if len(alike) > 1 and look and not given else None
        for name in alike:
            classes[name] = printable(name) if printable(name) in listed else joined or printable(name)
        if len({classes[name] for name in alike}) < len(alike):
            warnings.append(
                f"Warning: {some(map(ascii, alike))} differ only in white space or invisible characters, and are one "
                "class. To keep them apart, list all the classes in data.classes"
            )
    lookalikes = _grouped(
        set(classes.values()) - listed, lambda name: loosely(unicodedata.normalize("NFKC", as_seen(name)))
    )
    for alike in (alike for alike in lookalikes.values() if len(alike) > 1):
        warnings.append(f"Warning: {some(map(ascii, alike))} look alike, but are separate classes")
    return classes, warnings


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in sorted(names):
        groups[key(name)].append(name)
    return groups


def settle_classes(
    train: Sequence[str], val: Sequence[str], given: Sequence[str], source: str, test: Sequence[str] = ()
) -> list[str]:
    """`train`, `val` and `test` hold each sample's class name."""
    classes = list(given) or _found_classes(set(train or val), source)
    repeated = [name for name, count in collections.Counter(classes).items() if count > 1]
    if repeated:
        raise InputError(f"data.classes has {some(repeated)} more than once.")
    spellings = {loosely(name): name for name in classes}
    for split, names in (("training", train), ("validation", val), ("test", test)):
        unknown = sorted(set(names) - set(classes))
        if unknown:
            hints = (f"{n} (is it {spellings[loosely(n)]}?)" if loosely(n) in spellings else n for n in unknown)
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
    spellings = collections.Counter(map(loosely, names))
    alike = sorted((name for name in names if spellings[loosely(name)] > 1), key=lambda name: (loosely(name), name))
    if alike:
        raise InputError(
            f"{source} has classes whose names are nearly the same: {some(alike, 10)}. Give each class one spelling, "
            "or if they are different classes, list them all in data.classes."
        )
    return sorted(names, key=int) if all(re.fullmatch(r"-?\d+", name) for name in names) else sorted(names)


def loosely(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name.casefold()).lstrip("0")
