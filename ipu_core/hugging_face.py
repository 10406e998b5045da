"""Importing the `hf` extra, and calling it on a stranger's files."""

from __future__ import annotations

import contextlib
import importlib
import sys
from typing import Any, Iterator

from ipu_core.config import InputError


def imported(name: str = "transformers") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f"This run needs {name}: pip install 'ipu-core[hf]'. ({error})") from error


def is_version_4() -> bool:
    """As on the SDK's stack."""
    return imported().__version__.startswith("4.")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the library's warnings, since the plan says what was adapted, and its progress bars in a log."""
    logging = imported().utils.logging
    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            undo.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield


@contextlib.contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Quietly, and any failure is an InputError."""
    with quiet():
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Which ones depends on the version, the file and the HTTP library.
            cause = f"it knows no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise InputError(f"{problem}: {cause if len(cause) < 200 else cause.split('. ')[0][:300]}") from error
