"""Fetching a file into the cache."""

from __future__ import annotations

import http.client
import os
import shutil
import urllib.request
import uuid
from pathlib import Path
from typing import Callable

_TIMEOUT_SECONDS = 30


class DownloadError(Exception):
    pass


def download(url: str, destination: Path, is_intact: Callable[[Path], bool]) -> None:
    """`destination` appears whole and checked, or not at all, however many processes ask at once."""
    partial = destination.with_name(f"{destination.name}.{uuid.uuid4().hex}.part")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        if not is_intact(partial):
            raise DownloadError(f"{url} does not match its checksum")
        os.replace(partial, destination)
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"{url}: {error}") from error
    finally:
        if partial.exists():
            partial.unlink()
