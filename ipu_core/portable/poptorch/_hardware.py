"""The calls that need an IPU, or Poplar's binaries. None of them invents an answer."""

from __future__ import annotations

from typing import Any, NoReturn

from .poptorch_core import Error

_EXECUTABLES = "a Poplar executable. Call compile(), which takes seconds here, and keep weights with state_dict()"
_GEOMETRIC = "the operations of poptorch_geometric, which is not covered"
_COUNTERS = "an IPU's own counters. getLatency() gives the time that emulation took"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Emulation is not hardware."""
    return False


def ipuHardwareVersion() -> int:
    """That of the chip that is emulated, the Mk2. Libraries check it before they choose their options."""
    return 2


def load(filename: str, edit_opts_fn: Any = None) -> NoReturn:
    _refuse("poptorch.load()", _EXECUTABLES)


def importPoptorchMetadataFromFile(filename: str) -> NoReturn:
    _refuse("importPoptorchMetadataFromFile()", _EXECUTABLES)


def ctc_beam_search_decoder(
    probs: Any, lengths: Any, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> NoReturn:
    _refuse("ctc_beam_search_decoder()", "Poplar's decoder. Return the log probabilities, and decode on the host")


def fps(src: Any, ptr: Any, ratio: float = 0.5, random_start: bool = False) -> NoReturn:
    _refuse("fps()", _GEOMETRIC)


def nearest(x: Any, y: Any, batch_x: Any = None, batch_y: Any = None) -> NoReturn:
    _refuse("nearest()", _GEOMETRIC)


def replicaGrouping(parameter: Any, *args: Any, **kwargs: Any) -> NoReturn:
    _refuse("replicaGrouping()", "weights that differ between replicas. Emulated replicas share theirs")


class HardwareMethods:
    """Those of `PoplarExecutor`."""

    def compileAndExport(self, filename: str, *args: Any, export_model: bool = True, **kwargs: Any) -> NoReturn:
        _refuse("compileAndExport()", _EXECUTABLES)

    def save(self, filename: str, export_model: bool = True, save_rng_state: bool = True) -> NoReturn:
        _refuse("save()", _EXECUTABLES)

    def loadExecutable(self, filename: str) -> NoReturn:
        _refuse("loadExecutable()", _EXECUTABLES)

    def cycleCount(self) -> NoReturn:
        _refuse("cycleCount(), like Options.logCycleCount,", _COUNTERS)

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
