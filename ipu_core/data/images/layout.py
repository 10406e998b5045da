"""Which files a folder of class folders holds, and in which class and split."""

from __future__ import annotations

import dataclasses
import os
import re
import unicodedata
from typing import Collection, Mapping, NamedTuple

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.classes import as_seen, loosely
from ipu_core.data.notes import some
from ipu_core.data.spelling import SPLITS

from .listing import contents, files_under, is_picture


class Sample(NamedTuple):
    path: str
    label: str  # Its folder's name, or its cell.
    split: str  # A set without splits is all "train". Only a third split is "test".
    place: str = ""  # In a CSV file: "FILE, line N".


@dataclasses.dataclass
class Listing:
    samples: list[Sample] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)  # One for each sample that cannot be used.
    notes: list[str] = dataclasses.field(default_factory=list)
    empty_splits: list[str] = dataclasses.field(default_factory=list)  # Their folders.
    heading: str = "label"  # In a CSV file, that of the labels.

    def of(self, split: str) -> list[Sample]:
        return [each for each in self.samples if each.split == split]

    def add_test(self, test: Listing, is_labelled: bool) -> None:
        """A competition's test images come without labels, or with a stand-in such as `unknown`."""
        if is_labelled:
            self.samples += test.samples
            self.faults += test.faults
            self.notes += test.notes
        else:
            self.notes.append("Not used: the test split, which has none of the training split's labels")

    def knows_any(self, labels: Collection[str], given: Collection[str]) -> bool:
        known = {loosely(as_seen(name)) for name in {*given, *(each.label for each in self.samples)}}
        return any(loosely(as_seen(name)) in known for name in labels)


def class_name(text: str) -> str:
    """One spelling, since macOS stores an accent apart from its letter and others do not."""
    return unicodedata.normalize("NFC", text).strip()


def split_folders(root: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for folder in contents(root)[0]:
        split = _split_named_by(folder)
        if split and found.setdefault(split, folder) != folder:
            raise InputError(f"Both {printable(found[split])} and {printable(folder)} could be the {split} split.")
    # A lone `train` with images right inside it is a class, beside `bus` and `car`.
    return found if len(found) > 1 or any(contents(folder)[0] for folder in found.values()) else {}


def _split_named_by(folder: str) -> str | None:
    name = os.path.basename(folder).lower()
    if name in SPLITS:
        return SPLITS[name]
    # `training_set` and `test2017` are splits if they hold class folders. `train_station` holds images.
    splits = {SPLITS[word] for word in re.findall("[a-z]+", name) if word in SPLITS}
    if len(splits) == 1:
        folders, files = contents(folder)
        if folders and not any(map(is_picture, files)):
            return splits.pop()
    return None


def used_splits(found: Mapping[str, str], use_test: bool) -> dict[str, str]:
    """Without a validation split, the test split is that."""
    if "val" not in found:
        return {"val" if split == "test" else split: found[split] for split in ("train", "test") if split in found}
    return {split: found[split] for split in ("train", "val", "test")[: 2 + use_test] if split in found}


def list_class_folders(
    root: str, evaluation_only: bool = False, use_test: bool = False, given: Collection[str] = ()
) -> Listing:
    listing, test = Listing(), Listing()
    folders, files = contents(root)
    splits = split_folders(root)
    if not splits and len(folders) == 1 and split_folders(folders[0]):  # As an archive unpacks.
        return list_class_folders(folders[0], evaluation_only, use_test, given)
    if not splits and len(folders) > 1 and all(len(split_folders(folder)) > 1 for folder in folders):
        return _list_splits_in_classes(root, folders, use_test)
    used = used_splits(splits, use_test) if splits else {"train": root}
    if splits:
        unused = [path for path in folders if path not in used.values()]
        loose = [path for path in unused if path not in splits.values() and any(map(is_picture, contents(path)[1]))]
        if loose and len(splits) == 1:
            raise InputError(
                f"In {printable(root)}, {some(map(os.path.basename, splits.values()))} looks like a split, but "
                f"{some(map(os.path.basename, loose))} like a class. "
                "Point data.root at the folder that holds the class folders."
            )
        unused += filter(is_picture, files)
        if unused:
            listing.notes.append(f"Not used: {some(os.path.basename(path) for path in unused)}")
    if evaluation_only and "val" in used:
        used.pop("train", None)
    others: list[str] = []
    for split, folder in used.items():
        others += _add_split(test if split == "test" else listing, split, folder)
    listing.empty_splits = [used[split] for split in used if splits and split != "test" and not listing.of(split)]
    if "test" in used:
        listing.add_test(test, listing.knows_any({each.label for each in test.samples}, given))
    _note_others(listing, others, root)
    return listing


def _list_splits_in_classes(root: str, class_folders: list[str], use_test: bool) -> Listing:
    listing = Listing()
    others: list[str] = []
    unused = list(filter(is_picture, contents(root)[1]))
    for folder in class_folders:
        used = used_splits(split_folders(folder), use_test)
        folders, files = contents(folder)
        unused += [path for path in (*folders, *filter(is_picture, files)) if path not in used.values()]
        for split, inner in used.items():
            _add_class(listing, split, inner, os.path.basename(folder), others)
    if unused:
        listing.notes.append(f"Not used: {some(os.path.relpath(path, root) for path in unused)}")
    _note_others(listing, others, root)
    return listing


def _add_class(listing: Listing, split: str, folder: str, name: str, others: list[str]) -> int:
    """Returns how many images it has. Its other files go to `others`."""
    before, label = len(listing.samples), class_name(name)
    for path in files_under(folder):
        if is_picture(path):
            listing.samples.append(Sample(path, label, split))
        else:
            others.append(path)
    return len(listing.samples) - before


def _note_others(listing: Listing, others: list[str], root: str) -> None:
    if others:
        names = some((os.path.relpath(path, root) for path in others[:3]), 3) + ", ..." * (len(others) > 3)
        listing.notes.append(f"Files that are not images, and were passed over: {len(others):,} ({names})")


def _add_split(listing: Listing, split: str, folder: str) -> list[str]:
    """Returns the files that are not images."""
    class_folders, files = contents(folder)
    if class_folders == [os.path.join(folder, os.path.basename(folder))] and contents(class_folders[0])[0]:
        class_folders, inner_files = contents(class_folders[0])  # An archive, unpacked into a folder of its name.
        files += inner_files
    others, empty = [], []
    for path in files:
        if is_picture(path):
            listing.faults.append(f"{printable(path)} is in no class folder.")
        else:
            others.append(path)
    for class_folder in class_folders:
        if not _add_class(listing, split, class_folder, os.path.basename(class_folder), others):
            empty.append(os.path.basename(class_folder))
    if empty:
        listing.notes.append(f"Warning: folders without images in {printable(folder)}: {some(empty)}")
    return others
