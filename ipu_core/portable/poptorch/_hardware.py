"""The calls that need an IPU, or Poplar's binaries. None of them invents an answer."""

from __future__ import annotations

from typing import Any, NoReturn

from .poptorch_core import Error

_EXECUTABLES = "a Poplar executable. Call compile(), which takes seconds here, and keep weights with state_dict()"
_COUNTERS = "an IPU's own counters. getLatency() gives the time that emulation took"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Emulation is not hardware."""
    return False


def ipuHardwareVersion() -> int:
    raise AssertionError("There is no IPU hardware: this PopTorch is ipu-core's emulation.")


def load(filename: str, edit_opts_fn: Any = None) -> NoReturn:
    _refuse("poptorch.load()", _EXECUTABLES)


class HardwareMethods:
    """Those of `PoplarExecutor`."""

    def compileAndExport(self, filename: str, *args: Any, export_model: bool = True, **kwargs: Any) -> NoReturn:
        _refuse("compileAndExport()", _EXECUTABLES)

    def save(self, filename: str, export_model: bool = True, save_rng_state: bool = True) -> NoReturn:
        _refuse("save()", _EXECUTABLES)

    def loadExecutable(self, filename: str) -> NoReturn:
        _refuse("loadExecutable()", _EXECUTABLES)

    def cycleCount(self) -> NoReturn:
        _refuse("cycleCount()", _COUNTERS)

    def getPerfCounters(self) -> NoReturn:
        _refuse("getPerfCounters()", _COUNTERS)

    def getHostIpuLatency(self) -> NoReturn:
        _refuse("getHostIpuLatency()", _COUNTERS)

    def getComputeLatency(self) -> NoReturn:
        _refuse("getComputeLatency()", _COUNTERS)

    def getIpuHostLatency(self) -> NoReturn:
        _refuse("getIpuHostLatency()", _COUNTERS)


def _refuse(call: str, needs: str) -> NoReturn:
    raise Error(f"{call} cannot be emulated: it needs real IPU hardware and Graphcore's SDK, for {needs}.")
