"""Keeping freed memory for the next step.

glibc gives a large block back to the system when it is freed. A step that frees and allocates the same few megabytes
then pays a page fault for every 4 kB, which can take longer than the arithmetic.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_FREE_BYTES = 1 << 30
_LARGEST_KEPT_BLOCK = 1 << 25  # The most that glibc accepts.
_USERS_OWN_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


@functools.lru_cache(maxsize=None)
def keep_freed_memory() -> None:
    """Change glibc's settings for the whole process, unless the user has set them."""
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in _USERS_OWN_SETTINGS):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
