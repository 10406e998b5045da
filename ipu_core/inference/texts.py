"""The inputs of a run on text: its tokens, under `transformers`' names."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import logging
import re
from pathlib import Path
from typing import Any, Collection, Iterator, NamedTuple, Sequence

import numpy as np
from torch import Tensor, nn

from ipu_core.assembly.components import build_data
from ipu_core.config import Config, InputError
from ipu_core.config.data_keys import DATA_TARGETS, TEXTS
from ipu_core.config.printing import printable
from ipu_core.data.tables import require_pyarrow
from ipu_core.data.tables.headings import heading_key
from ipu_core.data.texts.dataset import TextData, is_table, text
from ipu_core.data.texts.encoding import FILE, Encoded, Encoding
from ipu_core.data.texts.plain import opened
from ipu_core.runs.saved import recorded_fingerprint

from .inputs import Batch, Inputs, OnError, Request, ScoredData, moved

_BATCH = 32
_SHARES = {"val_share", "test_share", "split_seed"}

_log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    key: dict[str, Any]
    place: str
    text: Any  # As `Encoding.encode` takes it.


class TextInputs(Inputs):
    noun, options, writes_csv = "texts", ("text", "text_pair"), True

    @functools.cached_property
    def data(self) -> TextData:
        encoding = Encoding.saved_in(self.run.path)
        if encoding is None:
            raise InputError(f"{self.run.path} has no {FILE} and no tokenizer, so we cannot encode a text as it did.")
        return TextData.without_samples(encoding, str(self.run.path))

    def noise(self, count: int) -> dict[str, np.ndarray]:
        encoding, random = self.data.encoding, np.random.RandomState(count)
        words = np.setdiff1d(np.arange(encoding.tokenizer.size), encoding.tokenizer.markers)
        ids, lengths = random.choice(words, (count, encoding.length)), random.randint(encoding.length, size=count) + 1
        for place, token in enumerate(encoding.tokenizer.frame[1][::-1], start=1):  # Some models pool by the last.
            ids[np.arange(count), lengths - place] = token
        return encoding.inputs(ids, lengths, np.zeros_like(ids) if encoding.has_pairs else None)

    def encoder(self) -> nn.Module:
        return _ByName()

    def read(self, request: Request, on_error: OnError) -> Iterator[Batch]:
        texts, pairs, encoding = request.text or (), request.text_pair or (), self.data.encoding
        if texts and request.paths:
            raise InputError("Give either --text or files.")
        if len(pairs) != len(texts) * encoding.has_pairs:
            taken = "pairs of texts, so each --text needs a" if encoding.has_pairs else "one text, so it takes no"
            raise InputError(f"This model reads {taken} --text-pair.")
        if not all(each.strip() for each in (*texts, *pairs)):
            raise InputError("The text is empty.")
        given = zip(texts, pairs) if pairs else (self._as_text(each) for each in texts)
        typed = [_Sample({"row": row}, f"text {row}", each) for row, each in enumerate(given)]
        return self._batches(itertools.chain(typed, self._files(request.paths, on_error)), on_error)

    def metadata(self) -> dict[str, str]:
        encoding = self.data.encoding
        return {
            "tokenizer": encoding.tokenizer.for_length(encoding.length),
            "padding": json.dumps(encoding.tokenizer.padding),
            "instructions": (
                f"`tokenizer` is for `tokenizers.Tokenizer.from_str`. It cuts each text to {encoding.length} tokens, "
                "and fills its row on the right with `padding`, where attention_mask is 0."
            ),
        }

    def scored(self, config: Config, keys: Collection[str], is_chosen: bool, split: str) -> ScoredData:
        """The run's own split, wherever its files now are, or else all of a file that `keys` name."""
        own, arguments = self.config.data, config.data.arguments
        if config.data.target not in (own.target, TEXTS):
            raise InputError(f"The run's inputs are texts, which {config.data.target} cannot give.")
        files = [name for name in (f"{split}_file", "root") if name in keys and arguments.get(name)]
        if "sequence_length" in arguments and "sequence_length" not in keys:
            arguments = {**arguments, "sequence_length": self.data.encoding.length}
        own_name = Path(own.arguments.get("root") or "").name
        seems_own = files == ["root"] and Path(arguments["root"]).name == own_name
        try:
            data = build_data(dataclasses.replace(config, data=dataclasses.replace(config.data, arguments=arguments)))
            if recorded_fingerprint(data.describe()) == recorded_fingerprint(self.run.summary):
                return ScoredData(data, True)
        except InputError as error:
            if seems_own or not keys:
                raise moved(error) from None
            if not files:
                raise
        if files:
            for name in sorted(_SHARES.intersection(keys)):
                raise InputError(f"data.{name} would be ignored, since all of {arguments[files[0]]} is scored.")
            kept = {
                x: arguments[x] for x in DATA_TARGETS[TEXTS] if x in arguments and not x.endswith(("_file", "_share"))
            }
            kept.update(root=arguments[files[0]], only=split, run_folder=self.run.path)
            data = text(**kept, target_kind=self.data.target_kind)
        is_gone = bool(own_name) and not Path(own.arguments["root"]).expanduser().exists()
        if seems_own or is_gone or not keys or _SHARES.intersection(keys):
            _log.warning(
                f"Warning: {data.source} does not give the run's own {split} split. What is scored may include text "
                "that the model trained on, which flatters the scores."
            )
        return ScoredData(data, False)

    def _as_text(self, text: str) -> Any:
        return text.split() if self.data.target_kind == "token_class" else text

    def _files(self, paths: Sequence[str], on_error: OnError) -> Iterator[_Sample]:
        for path in paths:
            key, count = {"file": path} if len(paths) > 1 else {}, 0
            try:
                for count, (place, each) in enumerate(
                    self._table(path) if self._is_table(path) else self._lines(path), 1
                ):
                    if isinstance(each, InputError):
                        on_error(each)
                    else:
                        yield _Sample({**key, "row": count - 1}, place, each)
                if not count:
                    raise InputError(f"{printable(path)} is empty: it holds no text.")
            except InputError as error:
                on_error(error)

    def _is_table(self, path: str) -> bool:
        """By its name, or by a first line that has the run's headings."""
        if is_table(path):
            return True
        with opened(Path(path).expanduser()) as file:
            first = next((line for line in file if line.strip()), "")
        headings = {heading_key(cell.strip().strip('"')) for cell in re.split("[,;|\t]", first)}
        return len(headings) > 1 and headings >= set(map(heading_key, self.data.encoding.columns))

    def _lines(self, path: str) -> Iterator[tuple[str, Any]]:
        if self.data.encoding.has_pairs:
            raise InputError(f"This model reads pairs of texts, so {printable(path)} must be a table.")
        with opened(Path(path).expanduser()) as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield f"{printable(path)}, line {number}", self._as_text(line.rstrip("\n"))

    def _table(self, path: str) -> Iterator[tuple[str, Any]]:
        require_pyarrow()
        from ipu_core.data.tables.files import TableFile
        from ipu_core.data.texts.rows import text_of

        encoding = self.data.encoding
        file = TableFile(path, encoding.columns)
        headings = file.require(encoding.columns, "which the model reads")
        for rows in file.batches():
            for row, cells in enumerate(zip(*map(rows.cells, headings))):
                place = rows.place(row)
                try:
                    texts = [text_of(*each, place, encoding.kind == "token_class") for each in zip(cells, headings)]
                except InputError as error:
                    yield place, error
                else:
                    yield place, tuple(texts) if encoding.has_pairs else texts[0]

    def _batches(self, samples: Iterator[_Sample], on_error: OnError) -> Iterator[Batch]:
        encoding, cut = self.data.encoding, 0
        while some := list(itertools.islice(samples, _BATCH)):
            pairs = list(zip(some, encoding.encode([each.text for each in some])))
            for sample in (sample for sample, encoded in pairs if not encoded.ids):
                on_error(InputError(f"{sample.place}: the tokenizer finds no tokens in the text."))
            pairs = [pair for pair in pairs if pair[1].ids]
            cut += sum(encoded.lost > 0 for _, encoded in pairs)
            if pairs:
                keys, places = zip(*((sample.key, sample.place) for sample, _ in pairs))
                finish = functools.partial(_by_words, pairs) if encoding.kind == "token_class" else None
                yield Batch(keys, encoding.padded([each for _, each in pairs]), places.__getitem__, finish)
        if cut:
            _log.warning(f"Warning: {cut:,} of the texts were cut to the run's {encoding.length} tokens.")


class _ByName(nn.Module):
    def forward(self, **arrays: Tensor) -> dict[str, Tensor]:
        return arrays


def _by_words(pairs: Sequence[tuple[_Sample, Encoded]], row: int, answer: dict[str, Any]) -> dict[str, Any]:
    """A word has its first token's tag, or None if it was cut off."""
    sample, encoded = pairs[row]
    return {"words": sample.text, "tags": [None if x is None else answer["tags"][x] for x in encoded.word_starts]}
