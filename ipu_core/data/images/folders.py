"""The user's own images: class folders, or a CSV file of names and labels."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.cache import cache_file
from ipu_core.data.classes import join_spellings, settle_classes
from ipu_core.data.notes import some
from ipu_core.data.order import held_out
from ipu_core.image_sizes import ImageSize

from .checking import check_files
from .csv_layout import list_tables, tables_in
from .dataset import ImageData, Split, fingerprint
from .layout import Listing, class_name, list_class_folders
from .options import Pixels, assemble
from .preprocessing import Preprocessing

_USUAL_SIZE = 224
_USUAL_VAL_SHARE = 0.2
_MOST_FAULTS_SHOWN = 100


def folder(
    root: str | None,
    mean: Pixels,
    std: Pixels,
    *,
    csv: str | None = None,
    val_csv: str | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    classes: Sequence[str | int] | None = None,
    val_share: float | None = None,
    split_seed: int = 0,
    channels: int = 3,
    image_size: ImageSize | None = None,
    background: int = 255,
    full_check: bool = False,
    skip_unusable: bool = False,
    workers: int | str = "auto",
    evaluation_only: bool = False,
    **keys: Any,
) -> ImageData:
    """`evaluation_only` is for scoring a trained model: it reads the validation split, or all if there is none."""
    given = [printable(class_name(str(name))) for name in classes or ()]
    root, tables = _locate(root, csv, val_csv)
    listing = Listing() if tables else list_class_folders(root, evaluation_only)
    tables = tables or _implied_tables(root, listing)
    if tables:
        listing = list_tables(root, tables, file_column, label_column, given)
    elif file_column or label_column:
        raise InputError("data.file_column and data.label_column need a CSV file. Set data.csv.")
    source = printable(" and ".join(tables.values()) or root)
    if val_share is not None and listing.paths["val"]:
        raise InputError(f"data.val_share={val_share} cannot apply, since {source} has a validation split of its own.")
    if evaluation_only:
        if listing.paths["val"]:
            listing.paths["train"], listing.labels["train"] = [], []
        val_share = val_share or 1

    paths, names = (np.array(each["train"] + each["val"], object) for each in (listing.paths, listing.labels))
    in_val = np.arange(len(paths)) >= len(listing.paths["train"])
    if not len(paths):
        layout = "ROOT/CLASS/IMAGE, ROOT/train/CLASS/IMAGE with val or test beside train, or a CSV file in data.csv"
        raise InputError(*listing.faults[:5], f"Found no labelled images in {source}. We read {layout}.")
    if listing.empty_splits:
        raise InputError(
            f"{some(listing.empty_splits)} holds no labelled images. Sort its images into class folders, or point "
            "data.root at one split, which we then divide."
        )
    cache = cache_file("checks", root, source, evaluation_only)
    facts, unusable = check_files(paths.tolist(), cache, full_check or skip_unusable, workers)
    faults = [*listing.faults, *unusable.values()]
    if faults and not skip_unusable:
        raise _refusal(faults, cache.with_suffix(".txt"))
    usable = np.delete(np.arange(len(paths)), list(unusable))
    if not len(usable) or (in_val.any() and not in_val[usable].any()):
        raise InputError(*faults[-5:], f"None of the {'validation ' * bool(len(usable))}images of {source} is usable.")
    paths, names, in_val, facts = paths[usable], names[usable], in_val[usable], facts[usable]

    spellings, warnings = join_spellings(set(names), given)
    names = np.array([spellings[name] for name in names], object)
    all_classes = settle_classes(names[~in_val].tolist(), names[in_val].tolist(), given, source)
    numbers = {name: number for number, name in enumerate(all_classes)}
    labels = np.array([numbers[name] for name in names], np.int64)
    notes = listing.notes + warnings
    if not in_val.any():
        share = val_share or _USUAL_VAL_SHARE
        in_val = held_out(labels, facts["content"], share, split_seed)
        if not in_val.any():
            raise InputError(f"{source} has too few images to split: no class has two.")
        if share < 1:
            notes.append(f"Validation is {share:g} of each class, chosen by data.split_seed={split_seed}")
    leaked = paths[in_val & np.isin(facts["content"], facts["content"][~in_val])]
    skipped = [fault.replace(os.path.join(printable(root), ""), "") for fault in faults]
    notes += _describe_flaws([os.path.relpath(path, root) for path in leaked], skipped)
    record = {
        "fingerprint": fingerprint(all_classes, facts["content"], labels, in_val),
        "skipped": len(skipped),
        "skipped_files": skipped,
        "val_copies_of_train": len(leaked),
    }
    preprocessing = Preprocessing(channels, image_size or _natural_size(facts["side"]), background=background)
    train, val = map(Split(paths, labels, preprocessing, contents=facts["content"]).take, (~in_val, in_val))
    keys.update(split_seed=split_seed, workers=workers)
    return assemble(train, val, all_classes, mean, std, f"folder ({source})", notes, record, **keys)


def _locate(root: str | None, csv: str | None, val_csv: str | None) -> tuple[str, dict[str, str]]:
    """The folder of the images, and the CSV file of each split that has one."""
    root = root or csv or val_csv
    if root is None:
        raise InputError("data=folder needs data.root: a folder of class folders, or a CSV file of names and labels.")
    root = os.path.abspath(os.path.expanduser(root))
    if not os.path.exists(root):
        raise InputError(f"{printable(root)} does not exist, or we may not look there.")
    if not os.path.isdir(root):
        if not root.lower().endswith((".csv", ".tsv", ".txt")):
            raise InputError(
                f"data.root={printable(root)} is neither a folder nor a CSV file. Unpack an archive first."
            )
        root, csv = os.path.dirname(root), csv or (None if val_csv and _path(val_csv, "") == root else root)
    return root, {split: _path(name, root) for split, name in (("train", csv), ("val", val_csv)) if name}


def _path(name: str, root: str) -> str:
    name = os.path.expanduser(name)
    inside = os.path.join(root, name)
    return os.path.abspath(inside if os.path.exists(inside) else name)


def _implied_tables(root: str, listing: Listing) -> dict[str, str]:
    """CSV files give the labels unasked only where the folders cannot."""
    tables = tables_in(root)
    if tables and len({*listing.labels["train"], *listing.labels["val"]}) > 1:
        listing.notes.append(
            f"Warning: labels come from the folders' names. To use {some(tables.values())}, set data.csv"
        )
        return {}
    return tables


def _describe_flaws(leaked: Sequence[str], skipped: Sequence[str]) -> Iterator[str]:
    if leaked:
        yield (
            f"Warning: validation files that are copies of training files, and so flatter the scores: {len(leaked):,} "
            f"({some(leaked, 3)})"
        )
    if skipped:
        shown = skipped[:_MOST_FAULTS_SHOWN]
        more = f". The first {len(shown)} follow, and summary.json names all" if len(shown) < len(skipped) else ""
        yield f"Skipped as unusable: {len(skipped):,}{more}"
        yield from shown


def _refusal(faults: list[str], report: Path) -> InputError:
    shown = faults[:_MOST_FAULTS_SHOWN]
    if len(shown) < len(faults):
        with contextlib.suppress(OSError):
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text("\n".join([*faults, ""]), encoding="utf-8")
            shown.append(f"These and the other {len(faults) - len(shown):,} are listed in {report}.")
    return InputError(
        *shown,
        f"Unusable samples: {len(faults):,}. Mend or remove them, or leave them out with data.skip_unusable=true.",
    )


def _natural_size(sides: np.ndarray) -> int:
    return int(sides[0]) if 0 < sides.min() == sides.max() <= _USUAL_SIZE else _USUAL_SIZE
