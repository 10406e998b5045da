"""Tables. `column`, `numbers`, `targets` and `splits` need no pyarrow, so that a list of images can use them too."""

import importlib.util

from ipu_core.config import InputError


def require_pyarrow() -> None:
    """Call this before importing `files`."""
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError("Reading a table needs pyarrow: pip install 'ipu-core[tables]'.")
