"""The keys of the `logger` group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from .rules import NULL, TEXT, key, list_of, one_of


@dataclass(frozen=True)
class Logger:
    progress: str = key(one_of("auto", "bar", "lines", "calls"))
    mode: str | None = key(one_of("online", "offline").absent_means(None))  # None: no W&B.
    project: str | None = key(TEXT.absent_means(None))
    entity: str | None = key((TEXT | NULL).absent_means(None))
    name: str | None = key((TEXT | NULL).absent_means(None))
    tags: list[str] | None = key(list_of(TEXT).absent_means(None))


def logger_problems(logger: Logger) -> Iterator[str]:
    for name in ("project", "entity", "name", "tags"):
        if logger.mode is None and getattr(logger, name) is not None:
            yield f"logger.{name} is for W&B. Add logger=wandb."
