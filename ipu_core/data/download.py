"""Fetching a file into the cache."""

from __future__ import annotations

import http.client
import logging
import shutil
import urllib.request
from pathlib import Path
from typing import Callable

from .cache import replacing

_TIMEOUT_SECONDS = 30

_log = logging.getLogger(__name__)


class DownloadError(Exception):
    pass


def download(url: str, destination: Path, is_intact: Callable[[Path], bool]) -> None:
    """Fetch the file unless an intact copy is there already. A failed or damaged download leaves nothing."""
    if is_intact(destination):
        return
    _log.info(f"Downloading {url}{', since the cached copy is damaged' if destination.exists() else ''}")
    try:
        with replacing(destination) as partial:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, partial.open("wb") as file:
                shutil.copyfileobj(response, file)
            if not is_intact(partial):
                raise DownloadError(f"{url} does not match its checksum")
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"{url}: {error}") from error
