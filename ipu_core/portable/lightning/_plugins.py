"""The accelerator and the precision plugin. Neither does any work: the strategy's executors do."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

PRECISIONS = ("32-true", "16-mixed", "16-true")


class AcceleratorMixin:
    """Emulated IPUs. `devices` counts replicas, not pipeline stages."""

    _lightning: ClassVar[Any]

    def setup(self, trainer: Any) -> None:
        if not hasattr(trainer.strategy, "poptorch_models"):
            raise self._lightning.utilities.exceptions.MisconfigurationException(
                'accelerator="ipu" needs strategy=IPUStrategy(...), or no strategy.'
            )

    def setup_device(self, device: torch.device) -> None:
        """Executors set up their own device."""

    def teardown(self) -> None:
        """Executors release their own device."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if not str(devices).isdigit():
            raise ValueError(f'With accelerator="ipu", devices is a number of replicas, not {devices!r}.')
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[int]:
        return list(range(devices))

    @staticmethod
    def auto_device_count() -> int:
        return 4

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "ipu"


class PrecisionMixin:
    """There is no autocast: "16-mixed" makes the inputs half, and "16-true" the module."""

    _lightning: ClassVar[Any]

    def __init__(self, precision: str | int = "32-true") -> None:
        precision = {"32": "32-true", "16": "16-mixed"}.get(str(precision), precision)  # Lightning 1's names.
        if precision not in PRECISIONS:
            # Graphcore's plugin raises the first, and all our other refusals are the second.
            bases = ValueError, self._lightning.utilities.exceptions.MisconfigurationException
            refusal = type("UnsupportedPrecision", bases, {})
            raise refusal(f"An IPU takes a precision of {', '.join(PRECISIONS)}, not {precision!r}.")
        self.precision = precision
