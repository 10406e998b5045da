"""Which tokenizer `data.tokenizer` means for a run."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from ipu_core.config import InputError
from ipu_core.config.schema import HF, Config

from . import tokenizer as tokenizers
from .store import Writer, cached
from .tokenizer import Tokenizer

USUAL_VOCABULARY = 2048
_FITTED = ("bpe", "characters")
_MOST_FITTED_ON = 2**22  # Characters. The fit's memory grows with them, and its result soon stops changing.


@dataclasses.dataclass(frozen=True)
class Choice:
    given: Tokenizer | None  # Otherwise one is fitted, as the rest says.
    kind: str = "bpe"
    size: int = USUAL_VOCABULARY
    has_frame: bool = False

    def tokenizer(
        self, key: Sequence[object], texts: Callable[[], Iterator[str]], characters: Callable[[], int]
    ) -> Tokenizer:
        """`key` identifies the training `texts`, which have about so many characters."""
        if self.given:
            return self.given

        def write(writer: Writer) -> dict[str, Any]:
            every = 1 if self.kind == "characters" else 1 + characters() // _MOST_FITTED_ON
            sample = (text for number, text in enumerate(texts()) if number % every == 0)
            files = tokenizers.fitted_files(self.kind, self.size, sample, self.has_frame)
            return {"files": {name: content.decode() for name, content in files.items()}}

        files = cached((*key, self.kind, self.size, self.has_frame), write)[1]["files"]
        source = f"{self.kind}, fitted to the training text"
        return Tokenizer({name: content.encode() for name, content in files.items()}, source)


def choose(setting: str, size: int | None, kind: str, config: Config | None) -> Choice:
    """`auto` is the tokenizer that the first weights were trained with, or else "bpe"."""
    model = config.model.arguments if config and config.model.target == HF else {}
    trust, given = bool(model.get("trust_remote_code")), None
    if setting not in ("auto", *_FITTED):
        given = tokenizers.pretrained(setting, "data.tokenizer", trust)
    elif setting == "auto" and config and config.weights_from:
        given = _of_run(Path(config.weights_from).expanduser().absolute())
        if given is None and not model:
            raise InputError(
                f"weights_from={config.weights_from} is not part of a run that has a tokenizer. Set data.tokenizer."
            )
    if setting == "auto" and model and given is None:
        given = tokenizers.pretrained(model["pretrained"], "model.pretrained", trust)
    if size is not None and (given or setting == "characters"):
        whose = given.source if given else "the characters"
        raise InputError(
            f"data.vocabulary_size is for data.tokenizer=bpe, but this run's tokenizer is that of {whose}."
        )
    return Choice(given, "bpe" if setting == "auto" else setting, size or USUAL_VOCABULARY, kind != "next_token")


def _of_run(path: Path) -> Tokenizer | None:
    """`path` is a run, one of its checkpoints, or a file in either."""
    run = next((each for each in (path, *list(path.parents)[:3]) if (each / "config.yaml").is_file()), None)
    return tokenizers.saved_in(run / tokenizers.FOLDER) if run else None
