"""The keys of the `logger` group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

from .rules import FLAG, NULL, TEXT, key, list_of, one_of


@dataclass(frozen=True)
class Logger:
    progress: str = key(one_of("auto", "bar", "lines", "calls"))
    mode: str | None = key(one_of("online", "offline").absent_means(None))  # None: no W&B.
    project: str | None = key(TEXT.absent_means(None))
    entity: str | None = key((TEXT | NULL).absent_means(None))
    name: str | None = key((TEXT | NULL).absent_means(None))
    tags: list[str] | None = key(list_of(TEXT).absent_means(None))
    tensorboard: bool = key(FLAG.absent_means(False))
    mlflow_experiment: str | None = key(TEXT.absent_means(None))  # None: no MLflow.

    @property
    def trackers(self) -> list[str]:
        """Each name is that of an option of the group, a package, an extra and a key of the summary."""
        chosen = {"wandb": self.mode, "tensorboard": self.tensorboard, "mlflow": self.mlflow_experiment}
        return [name for name in chosen if chosen[name]]


def logger_problems(logger: Logger) -> Iterator[str]:
    for name in ("project", "entity", "tags"):
        if logger.mode is None and getattr(logger, name) is not None:
            yield f"logger.{name} is for W&B. Add logger=wandb."
    if logger.name is not None and not (logger.mode or logger.mlflow_experiment):
        yield "logger.name is for W&B and MLflow. Add logger=wandb or logger=mlflow."
