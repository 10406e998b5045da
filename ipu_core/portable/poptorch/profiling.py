"""Tracepoints for Graphcore's system analyser. They record nothing, as in the SDK without `libpvti`."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: Any, *methods: str) -> Any:
        return obj

    def tracepoint(self, name: str) -> ContextManager[None]:
        return contextlib.nullcontext()
