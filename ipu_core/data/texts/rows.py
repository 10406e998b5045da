"""A table with a text in each row. Only its targets and splits are held in memory."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from ipu_core.config import InputError
from ipu_core.data.images.dataset import fingerprint
from ipu_core.data.notes import describe_counts, describe_numbers, some
from ipu_core.data.tables.column import quoted
from ipu_core.data.tables.files import TableFile
from ipu_core.data.tables.labelled import read_labelled

from .choice import Choice
from .encoding import Encoding
from .samples import Corpus, Texts
from .store import Column, Writer, cached, digests

_TEXTS_AT_ONCE = 512
_MOST_TAGS = 10_000


def read_rows(
    root: str, columns: Sequence[str], target: str | None, choice: Choice, length: int, kind: str | None, **keys: Any
) -> Corpus:
    """`keys` are `read_labelled`'s."""
    has_tags = kind == "token_class"
    streamed = [*columns, *([target] if has_tags and target else [])]
    given = [str(name) for name in keys.get("classes") or ()]
    found = read_labelled(root, None if has_tags else target, kind, [], streamed=streamed, **keys)
    files, kind = [part.file for part in found.rows.parts], found.targets.kind if found.targets else str(kind)
    is_training = np.zeros(len(found.rows), bool)
    is_training[found.splits.get("train", [])] = True

    def training_texts() -> Iterator[str]:
        for _, cells in itertools.compress(_cells(files, streamed, has_tags), is_training):
            yield from [" ".join(cells[0])] if has_tags else cells

    key = ("rows", digests(file.path for file in files), streamed, has_tags)
    tokenizer = choice.tokenizer(
        (*key, fingerprint([], is_training)), training_texts, lambda: files[0].path.stat().st_size
    )
    encoding = Encoding(tokenizer, length, kind, list(columns), found.targets.classes if found.targets else [])
    folder, facts = cached(
        (*key, tokenizer.digest, length, kind == "next_token"),
        lambda writer: _write(_cells(files, streamed, has_tags), len(found.rows), encoding, writer),
    )
    counts, lost = (Column(folder / name).whole() for name in ("counts", "lost"))
    starts, targets = np.cumsum(counts, dtype=np.int64) - counts, found.targets.values if found.targets else counts
    notes = [*found.notes, *_describe_lengths(counts, lost, found.splits, encoding)]
    if has_tags:
        encoding = dataclasses.replace(encoding, classes=_tag_classes(facts["tags"], given, str(target)))
        targets = np.array([encoding.classes.index(_named(tag, given)) for tag in facts["tags"]], np.int64)
        notes.insert(0, f"{len(encoding.classes)} tags: {some(encoding.classes, 20)}")
    elif found.targets and "train" in found.splits:
        train, val = (targets[found.splits[split]] for split in ("train", "val"))
        notes[:0] = describe_counts(encoding.classes, train, val) if encoding.classes else describe_numbers(train)
    stored = {name: Column(folder / name) for name in ("ids", "types", "tags") if name in facts["checksums"]}
    splits = {
        split: Texts(encoding, stored, starts[rows], counts[rows], targets if has_tags else targets[rows])
        for split, rows in found.splits.items()
    }
    checksums = np.array([checksum for _, checksum in sorted(facts["checksums"].items())])
    return Corpus(encoding, splits, fingerprint(encoding.classes, checksums, targets, *found.splits.values()), notes)


def text_of(cell: Any, heading: str, place: str, as_words: bool) -> Any:
    """A text, or a list of words. A cell that is no list gives the words between its spaces."""
    if isinstance(cell, dict) or (isinstance(cell, list) and not as_words):
        raise InputError(f"{place}, column {quoted(heading)}: a {type(cell).__name__} is not a text.")
    if isinstance(cell, list):
        text: Any = [str(word) for word in cell]
    else:
        text = "" if cell is None else re.sub(r"\r\n?", "\n", str(cell)).strip()
        text = text.split() if as_words else text
    if not any(part.strip() for part in text):
        raise InputError(f"{place}, column {quoted(heading)}: the text is empty. Fill it in, or remove the row.")
    return text


def _cells(files: Sequence[TableFile], names: Sequence[str], as_words: bool) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Each row's place, and its cells."""
    for file in files:
        headings = file.require(names, "which the config names")
        for rows in file.batches():
            for place, cells in zip(map(rows.place, range(len(rows))), zip(*map(rows.cells, headings))):
                yield place, tuple(text_of(*each, place, as_words) for each in zip(cells, headings))


def _write(cells: Iterator[tuple[str, Any]], total: int, encoding: Encoding, writer: Writer) -> dict[str, Any]:
    """Tags are numbered as they come, and the facts give each one's first place."""
    tags: dict[str, str] = {}
    with tqdm(None, "Tokenising", total, leave=False, delay=2, disable=None) as bar:
        while rows := list(itertools.islice(cells, _TEXTS_AT_ONCE)):
            encoded = encoding.encode([row if encoding.has_pairs else row[0] for _, row in rows])
            for (place, _), each in zip(rows, encoded):
                if not each.ids:
                    raise InputError(f"{place}: the tokenizer finds no tokens in the text. Remove the row.")
            writer.add("ids", [token for each in encoded for token in each.ids])
            writer.add("counts", [len(each.ids) for each in encoded])
            writer.add("lost", [each.lost for each in encoded])
            if encoding.has_pairs:
                writer.add("types", [kind for each in encoded for kind in each.types])
            if encoding.kind == "token_class":
                for place, (words, own) in rows:
                    if len(words) != len(own):
                        raise InputError(f"{place}: there are {len(words)} words, but {len(own)} tags.")
                    tags.update({tag: place for tag in own if tag not in tags})
                    if len(tags) > _MOST_TAGS:
                        raise InputError(f"{place}: data.target has more than {_MOST_TAGS:,} tags, which is the limit.")
                numbers = {tag: number for number, tag in enumerate(tags)}
                for (_, (_, own)), each in zip(rows, encoded):
                    at = {start: numbers[tag] for start, tag in zip(each.word_starts, own)}
                    writer.add("tags", [at.get(place, -1) for place in range(len(each.ids))])
            bar.update(len(rows))
    return {"tags": tags}


def _named(tag: str, given: Sequence[str]) -> str:
    """A number stands for that entry of `data.classes`."""
    return given[int(tag)] if tag not in given and tag in map(str, range(len(given))) else tag


def _tag_classes(places: Mapping[str, str], given: Sequence[str], target: str) -> list[str]:
    first = next(iter(places))
    for tag, place in places.items() if given else ():
        if _named(tag, given) not in given:
            raise InputError(f"{place}: {quoted(tag)} is not among the tags, which are {some(given, 20)}.")
    if not given and all(tag.isdigit() for tag in places):
        raise InputError(
            f"{places[first]}, column {quoted(target)}: the tags are numbers, which do not say where an entity begins. "
            "Name them in order, as in data.classes=[O,B-PER,I-PER]."
        )
    spellings: dict[str, str] = {}
    for tag, place in () if given else places.items():
        other = spellings.setdefault(tag.casefold(), tag)
        if other != tag:
            raise InputError(f"{place}: {quoted(tag)} is nearly the same as {quoted(other)}. Use one spelling.")
    if len(given or places) < 2:
        raise InputError(
            f"{places[first]}, column {quoted(target)}: {quoted(first)} is the only tag. A model needs two or more to "
            "tell apart."
        )
    return list(given or sorted(places))


def _describe_lengths(
    counts: np.ndarray, lost: np.ndarray, splits: Mapping[str, np.ndarray], encoding: Encoding
) -> list[str]:
    whole, cut = counts + lost, np.count_nonzero(lost)
    lines = [f"Texts of {whole.mean():.1f} tokens on average and {whole.max():,} at most, in rows of {encoding.length}"]
    if not cut:
        return [f"{lines[0]}: nothing is truncated"]
    lines.append(
        f"Truncated: {cut:,} of {len(counts):,} texts ({cut / len(counts):.1%}), which lose "
        f"{lost.sum() / whole.sum():.1%} of all tokens"
    )
    if encoding.kind == "token_class" and any(lost[rows].any() for split, rows in splits.items() if split != "train"):
        lines.append("Warning: the scores leave out the words that were cut off. Raise data.sequence_length")
    return lines
