"""A run's tokenizer: a pretrained one, or one that is fitted to the training text.

Only a new run loads one through `transformers`. From then on it is a tokenizer.json, which holds no code.
"""

from __future__ import annotations

import functools
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

from ipu_core.config import InputError
from ipu_core.hugging_face import imported, refusing

FOLDER = "tokenizer"  # In a run's folder, which `AutoTokenizer.from_pretrained` can load.
_MODEL, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_ROLES = ("pad", "bos", "eos", "mask", "unk")
_PAD, _START, _END, _MASK, _UNKNOWN = _OURS = ("<pad>", "<s>", "</s>", "<mask>", "<unk>")
_BYTES = 256


class Tokenizer:
    def __init__(self, files: Mapping[str, bytes], source: str) -> None:
        """`files` are those of `save_pretrained`, by name."""
        self.files, self.source = files, source
        try:
            self._library = imported("tokenizers").Tokenizer.from_str(files[_MODEL].decode())
            named = json.loads(files[_CONFIG])
            tokens = {role: named.get(f"{role}_token") for role in _ROLES}
            tokens = {role: each["content"] if isinstance(each, dict) else each for role, each in tokens.items()}
            self.special = {role: each and self._library.token_to_id(each) for role, each in tokens.items()}
        except InputError:
            raise
        except Exception as error:  # The library raises no narrower kind.
            raise InputError(f"The tokenizer in {source} is damaged or incomplete: {error}") from error
        self._library.no_padding()
        self._library.no_truncation()
        self.size: int = max(self._library.get_vocab().values()) + 1
        self.padding: int = next((each for each in map(self.special.get, ("pad", "eos")) if each is not None), 0)

    def for_length(self, length: int) -> str:
        """As JSON for the library, set to truncate and pad to `length`."""
        library = type(self._library).from_str(self._library.to_str())
        library.enable_truncation(length)
        library.enable_padding(length=length, pad_id=self.padding, pad_token=library.id_to_token(self.padding))
        return library.to_str()

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.files[_MODEL] + ascii(self.special).encode()).hexdigest()

    @functools.cached_property
    def markers(self) -> list[int]:
        """The tokens that stand for no text."""
        added = self._library.get_added_tokens_decoder()
        return [number for number, token in added.items() if token.special and number != self.special["unk"]]

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """What it puts before and after a text, such as [CLS] and [SEP]."""
        encoded = self._library.encode("a")
        own = [place for place, text in enumerate(encoded.sequence_ids) if text is not None]
        return encoded.ids[: own[0]], encoded.ids[own[-1] + 1 :]

    def encode(self, texts: Sequence[Any]) -> list[Any]:
        """Texts or pairs of them, to `tokenizers.Encoding`s with their frames."""
        return self._library.encode_batch(list(texts))

    def bare_ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._library.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(list(ids))


def saved_in(folder: Path) -> Tokenizer | None:
    if not folder.is_dir():
        return None
    return Tokenizer({file.name: file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()}, str(folder))


def pretrained(name: str, key: str, trust_remote_code: bool) -> Tokenizer:
    """`key` is the config key that gave the name."""
    transformers, folder = imported(), Path(name).expanduser()
    lacking = (
        "has no tokenizer" if folder.is_dir() else "is neither a folder nor a model that the Hugging Face Hub gives us"
    )
    if folder.is_dir() and not any(folder.glob("*token*")) and not any(folder.glob("*vocab*")):
        raise InputError(f"{key}={name} has no tokenizer. Name one as data.tokenizer.")
    with refusing(f"{key}={name} {lacking}"):
        location = str(folder) if folder.is_dir() else name
        loaded = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    if not loaded.is_fast:
        raise InputError(f"{key}={name} has a {type(loaded).__name__}, which the `tokenizers` library cannot run.")
    with tempfile.TemporaryDirectory() as temporary:
        loaded.save_pretrained(temporary)
        files = {file.name: file.read_bytes() for file in sorted(Path(temporary).iterdir()) if file.is_file()}
    roles = {f"{role}_token": loaded.special_tokens_map.get(f"{role}_token") for role in _ROLES}
    config = {**json.loads(files[_CONFIG]), **{role: str(token) for role, token in roles.items() if token}}
    return Tokenizer({**files, _CONFIG: json.dumps(config, indent=2).encode()}, name)


def fitted_files(kind: str, size: int, texts: Iterable[str], has_frame: bool) -> dict[str, bytes]:
    """Of a new "bpe" tokenizer of at most `size` tokens, or of one with a token for each of the texts' characters."""
    library = imported("tokenizers")
    if kind == "characters":
        characters: set[str] = set()
        for text in texts:
            characters.update(text)
        numbered = {token: number for number, token in enumerate([*_OURS, *sorted(characters)])}
        made = library.Tokenizer(library.models.BPE(numbered, [], unk_token=_UNKNOWN))
        made.add_special_tokens(list(_OURS))
        made.decoder = library.decoders.Fuse()
    else:
        if size < _BYTES + len(_OURS):
            raise InputError(
                f"data.vocabulary_size={size} is too small: the bytes and markers take {_BYTES + len(_OURS)}."
            )
        made, by_bytes = library.Tokenizer(library.models.BPE()), library.pre_tokenizers.ByteLevel
        made.pre_tokenizer, made.decoder = by_bytes(add_prefix_space=False), library.decoders.ByteLevel()
        trainer = library.trainers.BpeTrainer(
            vocab_size=size, special_tokens=list(_OURS), initial_alphabet=by_bytes.alphabet(), show_progress=False
        )
        made.train_from_iterator(texts, trainer)
    if has_frame:
        made.post_processor = library.processors.TemplateProcessing(
            single=f"{_START} $A {_END}",
            pair=f"{_START} $A {_END} $B:1 {_END}:1",
            special_tokens=[(token, made.token_to_id(token)) for token in (_START, _END)],
        )
    tokens = {f"{role}_token": token for role, token in zip(_ROLES, _OURS)}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **tokens}
    if has_frame:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    return {_MODEL: made.to_str().encode(), _CONFIG: json.dumps(config, indent=2).encode()}
