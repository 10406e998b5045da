"""The user's own images: class folders, or a CSV file of names and labels."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ipu_core.config import InputError
from ipu_core.config.printing import printable
from ipu_core.data.cache import cache_file
from ipu_core.data.notes import some
from ipu_core.data.order import held_out
from ipu_core.image_sizes import ImageSize

from .checking import check_files
from .csv_layout import Reading, list_tables, tables_in
from .dataset import ImageData, Split, fingerprint
from .layout import Listing, Sample, class_name, list_class_folders
from .options import Pixels, assemble, image_target_kind
from .preprocessing import Preprocessing
from .targets import cell_targets, check_variety, class_targets, hints_of_another_task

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
    test_csv: str | None = None,
    use_test: bool = True,
    file_column: str | None = None,
    label_column: str | None = None,
    label_separator: str | None = None,
    decimal: str | None = None,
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
    target_kind: str | None = None,
    **keys: Any,
) -> ImageData:
    """`evaluation_only` is for scoring a trained model: it reads the validation split, or all if there is none."""
    given = [printable(class_name(str(name))) for name in classes or ()]
    kind = image_target_kind(target_kind, label_separator)
    if decimal and kind != "number":
        raise InputError("data.decimal is for a CSV file of numbers, which needs task=regression.")
    root, tables = _locate(root, csv, val_csv, test_csv)
    listing = Listing() if tables else list_class_folders(root, evaluation_only, use_test, given)
    tables = tables or _implied_tables(root, listing, kind == "number" or bool(label_separator))
    if tables:
        listing = list_tables(root, tables, Reading(file_column, label_column, kind, given, use_test), bool(test_csv))
    elif file_column or label_column or label_separator:
        raise InputError("data.file_column, data.label_column and data.label_separator need a CSV file. Set data.csv.")
    source = printable(" and ".join(tables.values()) or root)
    has_val = bool(listing.of("val"))
    if val_share is not None and has_val:
        raise InputError(f"data.val_share={val_share} cannot apply, since {source} has a validation split of its own.")
    samples = [*(() if evaluation_only and has_val else listing.of("train")), *listing.of("val"), *listing.of("test")]
    cache = cache_file("checks", root, source, evaluation_only)
    samples, facts, faults = _usable(samples, listing, source, cache, full_check, skip_unusable, workers)

    has_cells = bool(tables) and kind != "class"
    if has_cells:
        targets = cell_targets(samples, listing.heading, kind, given, label_separator, decimal)
    else:
        targets = class_targets(samples, given, source)
    notes, labels = listing.notes + targets.warnings, targets.values
    paths = np.array([each.path for each in samples], object)
    in_val, in_test = (np.array([each.split == split for each in samples]) for split in ("val", "test"))
    rest = ~in_test
    if not has_val:
        share = val_share or (1 if evaluation_only else _USUAL_VAL_SHARE)
        strata = np.zeros(rest.sum()) if has_cells else labels[rest]
        in_val[rest] = held_out(strata, facts["content"][rest], share, split_seed)
        if not in_val.any():
            hints = hints_of_another_task(targets.classes)
            raise InputError(f"{source} has too few images to split: no class has two.", *hints)
        if share < 1:
            whole = "the images" if has_cells else "each class"
            notes.append(f"Validation is {share:g} of {whole}, chosen by data.split_seed={split_seed}")
    in_training = rest & ~in_val
    if has_cells and in_training.any():
        check_variety(targets, samples, listing.heading, in_training)

    content = facts["content"]
    copies = {
        "validation files that are copies of training files": in_val & np.isin(content, content[in_training]),
        "test files that are copies of training or validation files": in_test & np.isin(content, content[rest]),
    }
    skipped = [fault.replace(os.path.join(printable(root), ""), "") for fault in faults]
    notes += _describe_flaws(
        {what: [os.path.relpath(x, root) for x in paths[copies[what]]] for what in copies}, skipped
    )
    val_copies, test_copies = (int(marks.sum()) for marks in copies.values())
    # The test split has no part in the fingerprint or the images' size, so a run is the same with it and without.
    record = {
        "fingerprint": fingerprint(targets.classes, content[rest], labels[rest], in_val[rest]),
        "skipped": len(skipped),
        "skipped_files": skipped,
        "val_copies_of_train": val_copies,
    }
    preprocessing = Preprocessing(channels, image_size or _natural_size(facts["side"][rest]), background=background)
    train, val, test = map(Split(paths, labels, preprocessing, contents=content).take, (in_training, in_val, in_test))
    if len(test):
        record["test_fingerprint"] = fingerprint(targets.classes, content[in_test], labels[in_test])
        record["test_copies"] = test_copies
    keys.update(split_seed=split_seed, workers=workers, test=test if len(test) else None, target_kind=kind)
    return assemble(train, val, targets.classes, mean, std, f"folder ({source})", notes, record, **keys)


def _usable(
    samples: list[Sample], listing: Listing, source: str, cache: Path, full: bool, skip: bool, workers: int | str
) -> tuple[list[Sample], np.ndarray, list[str]]:
    """The samples that can be read, their files' facts, and what is wrong with those that were skipped."""
    if all(each.split == "test" for each in samples):
        layout = "ROOT/CLASS/IMAGE, ROOT/train/CLASS/IMAGE with val or test beside train, or a CSV file in data.csv"
        raise InputError(*listing.faults[:5], f"Found no labelled images in {source}. We read {layout}.")
    if listing.empty_splits:
        raise InputError(
            f"{some(listing.empty_splits)} holds no labelled images. Sort its images into class folders, or point "
            "data.root at one split, which we then divide."
        )
    facts, unusable = check_files([each.path for each in samples], cache, full or skip, workers)
    faults = [*listing.faults, *unusable.values()]
    if faults and not skip:
        raise _refusal(faults, cache.with_suffix(".txt"), bool(listing.of("test")))
    kept = [each for row, each in enumerate(samples) if row not in unusable]
    left = {each.split for each in kept}
    for split in {each.split for each in samples} - left:
        if split != "train" or "val" not in left:
            which = {"train": "", "val": "validation ", "test": "test "}[split] if left else ""
            raise InputError(*faults[-5:], f"None of the {which}images of {source} is usable.")
    return kept, np.delete(facts, list(unusable)), faults


def _locate(root: str | None, csv: str | None, val_csv: str | None, test_csv: str | None) -> tuple[str, dict[str, str]]:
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
    if test_csv and not (csv or val_csv):
        raise InputError("data.test_csv needs the other images in a CSV file too. Set data.csv.")
    names = {"train": csv, "val": val_csv, "test": test_csv}
    return root, {split: _path(name, root) for split, name in names.items() if name}


def _path(name: str, root: str) -> str:
    name = os.path.expanduser(name)
    inside = os.path.join(root, name)
    return os.path.abspath(inside if os.path.exists(inside) else name)


def _implied_tables(root: str, listing: Listing, needs_cells: bool) -> dict[str, str]:
    """CSV files give the labels unasked only where the folders cannot."""
    tables = tables_in(root)
    if tables and not needs_cells and len({each.label for each in listing.samples}) > 1:
        listing.notes.append(
            f"Warning: labels come from the folders' names. To use {some(tables.values())}, set data.csv"
        )
        return {}
    return tables


def _describe_flaws(copies: Mapping[str, Sequence[str]], skipped: Sequence[str]) -> Iterator[str]:
    for what, names in copies.items():
        if names:
            yield f"Warning: {what}, and so flatter the scores: {len(names):,} ({some(names, 3)})"
    if skipped:
        shown = skipped[:_MOST_FAULTS_SHOWN]
        more = f". The first {len(shown)} follow, and summary.json names all" if len(shown) < len(skipped) else ""
        yield f"Skipped as unusable: {len(skipped):,}{more}"
        yield from shown


def _refusal(faults: list[str], report: Path, has_test: bool) -> InputError:
    shown = faults[:_MOST_FAULTS_SHOWN]
    if len(shown) < len(faults):
        with contextlib.suppress(OSError):
            report.parent.mkdir(parents=True, exist_ok=True)
            report.write_text("\n".join([*faults, ""]), encoding="utf-8")
            shown.append(f"These and the other {len(faults) - len(shown):,} are listed in {report}.")
    advice = "Mend or remove them, or leave them out with data.skip_unusable=true."
    advice += " data.use_test=false leaves out the whole test split." if has_test else ""
    return InputError(*shown, f"Unusable samples: {len(faults):,}. {advice}")


def _natural_size(sides: np.ndarray) -> int:
    return int(sides[0]) if 0 < sides.min() == sides.max() <= _USUAL_SIZE else _USUAL_SIZE
