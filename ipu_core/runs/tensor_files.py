"""Writing and reading safetensors files, without a second copy of a large model in memory."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Callable, Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from ipu_core.config import InputError

_WORD = 8  # The bytes that give the header's length, and to a multiple of which it is padded.


def in_pieces(
    tensors: Mapping[str, Tensor], fetch: Callable[[str], Tensor] | None = None
) -> Iterator[bytes | memoryview]:
    """The bytes of `safetensors.torch.save`, as views of the tensors, which may share memory or be strided.

    The library would join them in memory, and before version 0.8 its `save_file` copies them too.
    With `fetch`, `tensors` need have only shapes and dtypes, and each one's values are asked for as they are due.
    """
    # From empty tensors, the library gives the order and the names of the dtypes.
    outline = safetensors.torch.save({name: torch.empty(0, dtype=each.dtype) for name, each in tensors.items()})
    entries, end = json.loads(outline[_WORD:]), 0
    for name, entry in entries.items():
        start, end = end, end + tensors[name].numel() * tensors[name].element_size()
        entry.update(shape=list(tensors[name].shape), data_offsets=[start, end])
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % _WORD)
    yield len(header).to_bytes(_WORD, "little") + header
    fetch = fetch or tensors.__getitem__
    for tensor in (fetch(name).detach().cpu().contiguous() for name in entries if tensors[name].numel()):
        yield tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def read_tensors(file: Path) -> dict[str, Tensor]:
    """They are mapped from the file, and take memory only from their first use until the last of them is dropped."""
    try:
        with file.open("rb"):  # The library would call any file that it cannot open missing.
            return safetensors.torch.load_file(file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{file} is damaged: it is not a whole safetensors file ({error}).") from error
