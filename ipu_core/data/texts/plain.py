"""Plain text files, as one running text."""

from __future__ import annotations

import contextlib
import functools
import gzip
import itertools
import os
import re
import zlib
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from tqdm import tqdm

from ipu_core.config import InputError
from ipu_core.config.printing import printable

from .choice import Choice
from .encoding import Encoding
from .samples import Corpus, Windows
from .store import Column, Writer, cached, digests
from .tokenizer import Tokenizer

_USUAL_VAL_SHARE = 0.05
_BLOCKS, _LEAST_BLOCK, _MOST_BLOCK = 200, 64, 2**16  # A share is so many blocks, of so many characters.
_BLOCKS_AT_ONCE = 8
# Before a run of spaces, where no tokenizer would join the two sides. The first is the end of a line.
_CUTS = (re.compile(r".*\S(?=[^\S\n]*\n)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


def read_plain(
    roots: Mapping[str, str], shares: Mapping[str, float | None], seed: int, choice: Choice, length: int, kind: str
) -> Corpus:
    """`roots` has a file or folder for each split that is not a share of "train"."""
    files = {split: _listed(root) for split, root in roots.items()}
    real = [os.path.realpath(path) for paths in files.values() for path in paths]
    if len(set(real)) < len(real):
        raise InputError(
            "data.root, data.val_file and data.test_file must be different files, or the scores would be too "
            "optimistic."
        )
    for split in (split for split in files if shares.get(split) is not None):
        raise InputError(f"data.{split}_share would be ignored, since data.{split}_file gives that split.")
    taken = {split: share for split, share in shares.items() if share}
    if "train" in files and "val" not in files:
        taken.setdefault("val", _USUAL_VAL_SHARE)
    if sum(taken.values()) >= 1:
        raise InputError("data.val_share and data.test_share leave the train split empty.")
    blocks = _Blocks(files, taken, seed)
    key = ("plain", {split: digests(paths) for split, paths in files.items()}, sorted(taken.items()), seed)
    tokenizer = choice.tokenizer(key, blocks.training_texts, lambda: sum(blocks.sizes[x] for x in files["train"]))
    encoding = Encoding(tokenizer, length, kind, [], [])
    has_ends = kind == "next_token"
    folder, facts = cached((*key, tokenizer.digest, has_ends), functools.partial(_write, blocks, tokenizer, has_ends))
    splits = {split: Windows(encoding, Column(folder / split)) for split in sorted(facts["checksums"])}
    if any(each.stride < 1 for each in splits.values()):
        raise InputError(f"data.sequence_length={length} leaves no room for text beside the tokenizer's own markers.")
    for split in (split for split in (*files, *taken) if split not in splits or len(splits[split].ids) < 2):
        raise InputError(f"{printable(roots.get(split) or roots['train'])} is too short to give a {split} split.")
    origins = {split: f"data.{split}_file" for split in files if split != "train"}
    origins.update({split: f"a share of {share:g}, by data.split_seed={seed}" for split, share in taken.items()})
    origins = {split: f" from {origins[split]}" if split in origins else "" for split in (*files, *taken)}
    note = "; ".join(f"{len(splits[split].ids):,} {split} tokens{origin}" for split, origin in origins.items())
    fingerprint = zlib.crc32(ascii(sorted(facts["checksums"].items())).encode())
    return Corpus(
        encoding, splits, f"{fingerprint:08x}", [note, f"Cut into full rows of {length}: nothing is truncated"]
    )


class _Blocks:
    """The text in pieces, each with its split. They depend on the text alone, so all tokenizers get the same splits."""

    def __init__(self, files: Mapping[str, Sequence[Path]], shares: Mapping[str, float], seed: int) -> None:
        self.files, self._shares, self._seed = files, shares, seed

    @functools.cached_property
    def sizes(self) -> dict[Path, int]:
        return {path: _characters(path) for paths in self.files.values() for path in paths}

    def training_texts(self) -> Iterator[str]:
        return (text for split, text, _ in self if split == "train")

    def __iter__(self) -> Iterator[tuple[str, str, bool]]:
        """The split, the text, and whether it ends its file."""
        size = min(
            max(sum(self.sizes[path] for path in self.files.get("train", ())) // _BLOCKS, _LEAST_BLOCK), _MOST_BLOCK
        )
        counts = {path: -(-characters // size) for path, characters in self.sizes.items()}
        for split, paths in self.files.items():
            total = sum(counts[path] for path in paths)
            splits = iter(self._shared_out(total) if split == "train" else [split] * total)
            for path in paths:
                for number, text in enumerate(_pieces(path, size, counts[path]), start=1):
                    yield next(splits), text, number == counts[path]

    def _shared_out(self, count: int) -> list[str]:
        held = [split for split, share in sorted(self._shares.items()) for _ in range(max(1, round(share * count)))]
        if len(held) >= count:
            raise InputError(f"{printable(self.files['train'][0])} is too short to share between splits.")
        splits = held + ["train"] * (count - len(held))
        return [splits[place] for place in np.random.RandomState(self._seed).permutation(count)]


def _write(blocks: _Blocks, tokenizer: Tokenizer, has_ends: bool, writer: Writer) -> dict[str, Any]:
    end, remaining = tokenizer.special["eos"] if has_ends else None, iter(blocks)
    with tqdm(
        None, "Tokenising", sum(blocks.sizes.values()), leave=False, unit_scale=True, delay=2, disable=None
    ) as bar:
        while some := list(itertools.islice(remaining, _BLOCKS_AT_ONCE)):
            for (split, text, is_last), ids in zip(some, tokenizer.bare_ids([text for _, text, _ in some])):
                writer.add(split, [*ids, end] if is_last and end is not None else ids)
                bar.update(len(text))
    return {}


def _listed(root: str) -> list[Path]:
    path = Path(os.path.expanduser(root))
    if not os.path.isdir(path):
        if not os.path.isfile(path):
            raise InputError(f"{printable(path)} does not exist. Give a text file, a folder of them, or a table.")
        return [path]
    named = (each for each in path.rglob("*") if each.name.lower().endswith((".txt", ".txt.gz")) and each.is_file())
    files = sorted(each for each in named if not any(part[0] == "." for part in each.relative_to(path).parts))
    if not files:
        raise InputError(f"{printable(path)} holds no .txt file.")
    return files


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{printable(path)} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {printable(path)}: {error}.") from error


def _characters(path: Path) -> int:
    count, is_blank = 0, True
    with opened(path) as file:
        for piece in iter(functools.partial(file.read, 2**20), ""):
            count, is_blank = count + len(piece), is_blank and piece.isspace()
    if is_blank:
        raise InputError(f"{printable(path)} is empty: it holds no text.")
    return count


def _pieces(path: Path, size: int, count: int) -> Iterator[str]:
    rest = ""
    with opened(path) as file:
        for _ in range(count - 1):
            new = file.read(size)
            cut = next((found.end() for pattern in _CUTS if (found := pattern.match(new))), size)
            yield rest + new[:cut]
            rest = new[cut:]
        yield rest + file.read()
