"""The one place that chooses between Graphcore's SDK and our portable implementation of its APIs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import logging
import shutil
import subprocess
import tempfile
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from ipu_core import numerics, processes
from ipu_core.config import InputError
from ipu_core.numerics import rows
from ipu_core.paths import shipped_folder
from ipu_core.portable import device as emulation
from ipu_core.portable import poptorch as portable_poptorch
from ipu_core.portable import profiling as profiling  # For the planner, with or without the SDK.
from ipu_core.portable import strict as strict
from ipu_core.portable.poptorch import _recording
from ipu_core.portable.poptorch._compiler.functions import with_matching_dtypes as with_matching_dtypes
from ipu_core.portable.poptorch._nested import map_tensors as map_tensors
from ipu_core.portable.poptorch._nested import tensors_in as tensors_in
from ipu_core.portable.poptorch._replay import LEAST_EXPONENT as LEAST_EXPONENT
from ipu_core.portable.poptorch._replay import Replay as Replay
from ipu_core.portable.poptorch._replay import Rounding as Rounding
from ipu_core.portable.poptorch._scopes import Scope as Scope
from ipu_core.portable.poptorch._scopes import hold_in as hold_in
from ipu_core.portable.poptorch._scopes import weight_format as weight_format
from ipu_core.portable.poptorch._stages.absent import Absent as Absent
from ipu_core.portable.poptorch._stages.absent import is_absent as is_absent
from ipu_core.portable.poptorch._stages.absent import redirect as redirect
from ipu_core.portable.poptorch._stages.parts import Spread
from ipu_core.portable.poptorch._strict.loading import NOT_PICKLED, pickling_problem
from ipu_core.portable.poptorch.poptorch_core import FloatingPointTrap
from ipu_core.processes.group import Group

from . import tensorflow as _tensorflow

_SDK_OPTIMIZER = "ipu_state/"
_TORCH_FOR_STAGES = (2, 13)  # The interface of torch.distributed.pipelining changes between releases.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str  # "ipu", "cuda" or "cpu"
    reason: str
    gpu_name: str | None = None

    @property
    def emulated(self) -> bool:
        return self.kind != "ipu"

    def __str__(self) -> str:
        if self.kind == "ipu":
            return f"ipu, through Graphcore's SDK ({self.reason})"
        detail = self.gpu_name or f"threads: {torch.get_num_threads()}"
        return f"{self.kind} ({detail}), as IPU emulation ({self.reason})"


_selected = Device("cpu", "the default")


def join_processes(library: str) -> Group:
    """Before `select`, which gives each process a GPU of its own."""
    try:
        if processes.detect().launcher == "poprun" and _obstacle_to_ipu() is None:
            importlib.import_module("popdist").init()
        return processes.join(library)
    except processes.LaunchError as error:
        raise InputError(str(error)) from error


def select(requested: str, tensorflow: bool = False, is_strict: bool = False) -> Device:
    """Settle `device=` and `ipu.strict`. From here on, the functions below give that device's APIs."""
    global _selected
    strict.request(is_strict)
    try:
        strict.is_on()
    except ValueError as error:
        raise InputError(str(error)) from error
    _selected, group = _choose(requested, tensorflow), processes.current()
    if _selected.kind == "cuda" and group.size > 1:
        if tensorflow:
            _tensorflow.take_gpu(group.local_rank)
        else:
            torch.cuda.set_device(group.local_rank % torch.cuda.device_count())
    if not _selected.emulated and group.size > 1 and (tensorflow or group.launch.launcher != "poprun"):
        raise InputError(
            f"On IPUs, several processes need poprun and a PyTorch trainer, and {group.launch.launcher} started "
            f"{group.size}{' of trainer=tensorflow' if tensorflow else ''}. Use one process, or change that."
        )
    if _selected.emulated and tensorflow:
        _tensorflow.emulate_on(_selected.kind, torch.get_num_threads())
        if group.size > 1:
            _tensorflow.portable_system().change(process=group.rank, processes=group.size)
    elif _selected.emulated:
        emulation.set_device(_selected.kind)
        try:
            rows.check_variable()
        except ValueError as error:
            raise InputError(str(error)) from error
    return _selected


def check_stage_processes(count: int) -> None:
    """After `select`: refuse what only this machine can tell, and the config cannot."""
    is_old = tuple(map(int, torch.__version__.split(".")[:2])) < _TORCH_FOR_STAGES
    obstacles = {
        f"needs torch {'.'.join(map(str, _TORCH_FOR_STAGES))} or later for torch.distributed.pipelining, but this is "
        f"torch {torch.__version__}. Upgrade it": is_old,
        "cannot work on real IPUs, where one process drives all the IPUs of a replica. Emulate them with device=cpu": (
            not _selected.emulated
        ),
        f"cannot work in strict mode, since Graphcore's SDK has nothing like it. Unset {strict.VARIABLE}": (
            strict.is_on()
        ),
        "cannot work over Horovod, which distributed=auto chose for this launcher. Add distributed=torch": (
            processes.current().library == "horovod"
        ),
    }
    found = [obstacle for obstacle, is_there in obstacles.items() if is_there and count > 1]
    if found:
        raise InputError(*(f"ipu.stage_processes={count} {each}, or use ipu.stage_processes=1." for each in found))


def arrange_processes(stage_processes: int) -> None:
    """After `select`, in every process: group them into pipelines."""
    check_stage_processes(stage_processes)
    is_on_gpu = stage_processes > 1 and _selected.kind == "cuda"
    try:
        processes.arrange(stage_processes, torch.device(torch.cuda.current_device() if is_on_gpu else "cpu"))
    except processes.LaunchError as error:
        raise InputError(str(error)) from error


@contextlib.contextmanager
def emulating() -> Iterator[None]:
    """For planning: while this lasts, `poptorch()` is the portable one, even in a run on the SDK."""
    global _selected
    before, _selected = _selected, Device("cpu", "planning")
    try:
        yield
    finally:
        _selected = before


def poptorch() -> Any:
    return portable_poptorch if _selected.emulated else importlib.import_module("poptorch")


def replicated_options(replicas: int) -> Any:
    """`poptorch.Options` for this process's share of the replicas. PopTorch reduces gradients over them all."""
    if not _selected.emulated and processes.detect().launcher == "poprun":
        return importlib.import_module("popdist.poptorch").Options()
    group, options = processes.across_replicas(), poptorch().Options()
    options.Distributed.configureProcessId(group.rank, group.size)
    return options.replicationFactor(replicas // group.size)


def spread_stages(options: Any, ipus: int, is_timed: bool) -> None:
    """Have a model of so many IPUs run in the processes of this pipeline, if there are several."""
    count = processes.across_stages().size
    if count > 1:
        options.Distributed._spread_stages(Spread(count, ipus, is_timed))


def timed_passes(executor: Any) -> list[Any]:
    """When this process's stages ran in the last step, for `profiling.Measured`."""
    return executor._timed_passes()


def tensorflow_ipu() -> Any:
    """The module `tensorflow.python.ipu`."""
    return _tensorflow.ipu(_selected.emulated)


def tensorflow_system() -> Any:
    """The emulated IPUs' random state and counts of rounding. None on the SDK, which exposes neither."""
    return _tensorflow.portable_system() if _selected.emulated else None


def ipu_strategy(lightning: Any) -> Any:
    """The `IPUStrategy` class for one of Lightning's two packages, with the "ipu" accelerator registered."""
    if _selected.emulated:
        return importlib.import_module("ipu_core.portable.lightning").register(lightning).strategy
    strategy = getattr(lightning.strategies, "IPUStrategy", None)
    if strategy is None:
        raise InputError(
            "trainer=lightning on an IPU needs a Lightning that has its own IPUStrategy. "
            "Install 'pytorch-lightning==2.0.*', or use trainer=poptorch."
        )
    return strategy


def runtime_state(executor: Any) -> dict[str, Any]:
    """What decides the bits of an emulated run beyond its config. The SDK exposes nothing of the kind."""
    if not _selected.emulated:
        return {}
    return {"threads": torch.get_num_threads(), "matmul": matmul(), **executor._runtime_state()}


def matmul() -> str:
    """Whose matmul the emulation uses for large products."""
    return rows.current_matmul() if _selected.kind == "cpu" else rows.TORCH


class DeviceState(NamedTuple):
    """What an executor goes on from, beside the weights."""

    tensors: dict[str, torch.Tensor]  # From `device_state`.
    fused_micro_batches: int | None = None  # From `runtime_state`.


def device_state(executor: Any, optimizer: Any = None) -> dict[str, torch.Tensor]:
    """What a resume needs beside the weights: the optimiser's state and the random state. The next call spoils it."""
    if _selected.emulated:
        return executor._device_state(copy=False)
    saved = optimizer.state_dict()["ipu_state"] if optimizer else {}
    state = {_SDK_OPTIMIZER + name: value.clone() for name, value in saved.items()}
    # The first number is a seed of 64 unsigned bits, for which safetensors has no type on torch 2.0.
    return {**state, _sdk_random_key(): torch.from_numpy(np.array(executor.rng_state, np.uint64).view(np.int64))}


def compile_executor(executor: Any, inputs: Sequence[Any], saved: DeviceState | None, optimizer: Any = None) -> None:
    """Compile for these inputs, and restore any saved state. The emulation takes that before, and the SDK after."""
    if saved and _selected.emulated:
        executor._restore_device_state(*saved)
    executor.compile(*inputs)
    if not saved or _selected.emulated:
        return
    if optimizer:
        # The rate and other settings are in "ipu_param". Those are this run's, and so stay as they are.
        start = len(_SDK_OPTIMIZER)
        state = {key[start:]: value for key, value in saved.tensors.items() if key.startswith(_SDK_OPTIMIZER)}
        optimizer.load_state_dict({**optimizer.state_dict(), "ipu_state": state})
        executor.setOptimizer(optimizer)
    if _sdk_random_key() in saved.tensors:
        executor.rng_state = saved.tensors[_sdk_random_key()].numpy().view(np.uint64).tolist()
    else:
        _log.warning("Warning: the checkpoint has no random state for this process, so it starts again from the seed.")


def _sdk_random_key() -> str:
    """Each process has the generators of its own replicas."""
    return f"generators/{processes.current().rank}_of_{processes.current().size}"


def check_pickles(dataset: Any, name: str) -> None:
    """The SDK's asynchronous loader sends the dataset to a new process."""
    problem = pickling_problem(dataset)
    if problem:
        error = InputError(
            f"ipu.async_loading=true needs data that can be pickled, and {name} cannot be. {problem}. "
            "Replace lambdas and local classes with top-level ones, or use ipu.async_loading=false."
        )
        if not _selected.emulated:
            raise error
        strict.breach(NOT_PICKLED, error)


def is_floating_point_trap(error: Exception) -> bool:
    """Whether a `poptorch.Error` is the halt of `enableFloatingPointExceptions`. The SDK has no class for that."""
    if _selected.emulated:
        return isinstance(error, FloatingPointTrap)
    return "floating point exception" in str(error).lower().replace("-", " ")


def refuse_unless_emulating(reason: str) -> None:
    """For what only the emulation can do, and strict mode does not let it."""
    if not _selected.emulated:
        raise InputError(f"{reason}, and cannot run on IPUs. Use device=cpu to emulate it.")
    if strict.is_on():
        raise InputError(f"{reason}, and strict mode refuses it.")


def enter_scope(scope: Scope, made: Any) -> None:
    """While the emulation traces: what follows is in `scope`. The tensors in `made` are of the scope before."""
    recording = _recording.current()
    if recording:
        recording.scopes.enter(scope, tensors_in(made))


def numerics_stats(executor: Any) -> list[dict[str, float]]:
    """For each update of the last call: the loss scale, and the shares of values that saturated or flushed.

    Empty for a float32 model, and on the SDK, which does not count them.
    """
    return executor._numerics_stats() if _selected.emulated else []


def load_custom_ops() -> None:
    """Build the C++ ops of ops/ if need be, and load them. A run on the SDK needs the host's too, for the planner."""
    try:
        if not _selected.emulated:
            _load_popart_ops()
        torch.ops.load_library(str(numerics.library_path("custom_ops")))
    except numerics.BuildError as error:
        raise InputError(f"This model needs the C++ custom ops, which could not be built. {error}") from error


@functools.lru_cache(maxsize=None)
def _load_popart_ops() -> None:
    # Made afresh, since the library is tied to whichever SDK is enabled now.
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(shipped_folder("ops"), f"{scratch}/ops", ignore=shutil.ignore_patterns("build"))
        try:
            subprocess.run(["make", "-C", folder, "build/popart_ops.so"], capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise numerics.BuildError(f"Is the Poplar SDK enabled? {getattr(error, 'stderr', error)}") from error
        torch.ops.load_library(f"{folder}/build/popart_ops.so")


def _choose(requested: str, tensorflow: bool) -> Device:
    if requested == "cpu":
        return Device("cpu", "device=cpu")
    gpu_name = _tensorflow.gpu_name if tensorflow else _gpu_name
    if requested == "cuda":
        if gpu_name() is None:
            framework = "TensorFlow" if tensorflow else f"torch {torch.__version__}"
            raise InputError(f"device=cuda, but {framework} sees no GPU. Use device=cpu.")
        return Device("cuda", "device=cuda", gpu_name())
    obstacle = _tensorflow.obstacle_to_ipu(torch.get_num_threads()) if tensorflow else _obstacle_to_ipu()
    if obstacle is None:
        return Device("ipu", f"device={requested}")
    if requested == "ipu":
        raise InputError(
            f"device=ipu needs Graphcore's SDK and an IPU, but {obstacle}. Install and enable the Poplar SDK, "
            "or use device=auto to emulate the IPU."
        )
    if gpu_name():
        return Device("cuda", f"device=auto: {obstacle}", gpu_name())
    return Device("cpu", f"device=auto: {obstacle}, and there is no GPU")


def _gpu_name() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _obstacle_to_ipu() -> str | None:
    if importlib.util.find_spec("poptorch") is None:
        return "the SDK is not installed"
    try:
        sdk = importlib.import_module("poptorch")
    except (ImportError, OSError) as error:
        return f"the SDK's poptorch fails to import ({error})"
    if sdk is portable_poptorch:  # Under `ipu-core run`.
        return "the SDK is not installed"
    if not hasattr(sdk, "ipuHardwareIsAvailable"):
        return f"the poptorch found is not the SDK's ({sdk!r})"
    return None if sdk.ipuHardwareIsAvailable() else "the SDK finds no IPU"
