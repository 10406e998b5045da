"""Finding the files of `model.pretrained`, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Callable

from ipu_core.config import InputError


def local_folder(name: str) -> Path | None:
    try:
        path = Path(name).expanduser()
        return path.absolute() if path.is_dir() else None
    except (RuntimeError, OSError):  # An unknown ~user, or a name that is too long.
        return None


def finder(name: str) -> Callable[[str], Path | None]:
    """A function from a file's name to its path, or to None if the checkpoint has no such file."""
    folder = local_folder(name)
    if folder:
        return functools.partial(_in_folder, folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) or Path(name).parent.is_dir():
        raise InputError(f"model.pretrained={name} is neither a folder nor a Hugging Face name such as OWNER/MODEL.")
    return functools.partial(_download, name)


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _download(name: str, file: str) -> Path | None:
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise InputError(
            f"model.pretrained={name} is not a folder, and a download needs `pip install huggingface_hub`."
        ) from error
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # Which ones depends on the client's HTTP library.
        # The cache remembers what the Hub said it lacks, which tells that apart from being offline.
        is_absent = isinstance(error, EntryNotFoundError) and (
            not isinstance(error, FileNotFoundError) or try_to_load_from_cache(name, file) is not None
        )
        if is_absent:
            return None
        raise InputError(
            f"model.pretrained={name} is not a folder, and its {file} cannot be fetched from the Hugging Face Hub: "
            f"{' '.join(str(error).split())[:300]}"
        ) from error
