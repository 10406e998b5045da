"""Settings that `trainer=tensorflow` cannot honour."""

from __future__ import annotations

from typing import Iterator

from .schema import Config


def tensorflow_problems(config: Config) -> Iterator[str]:
    ipu = config.ipu
    if ipu.gradient_accumulation % ipu.stages:
        yield (
            f"trainer=tensorflow needs ipu.gradient_accumulation={ipu.gradient_accumulation} to be a multiple of "
            f"ipu.stages={ipu.stages}. Use {ipu.gradient_accumulation + -ipu.gradient_accumulation % ipu.stages}."
        )
