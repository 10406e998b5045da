"""The choice for TensorFlow: Graphcore's own build of it, or the stock one with our `ipu` module."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator

from ipu_core.config import InputError
from ipu_core.imports import import_for_good

_SDK_MODULE = "tensorflow.python.ipu"


@functools.lru_cache(maxsize=None)
def load() -> Any:
    """Import TensorFlow, without its start-up messages unless TF_CPP_MIN_LOG_LEVEL=0 asks for them."""
    package = importlib.util.find_spec("tensorflow")
    if package is None or package.origin is None:  # A mere folder of that name has no origin.
        raise InputError(
            "trainer=tensorflow needs TensorFlow, which is not installed. Run `pip install 'ipu-core[tensorflow]'` "
            "(in a checkout, `make setup`), or use trainer=poptorch."
        )
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    if not Path(package.origin).with_name("python").joinpath("ipu").is_dir():
        # Stock TensorFlow turns oneDNN on only for some processors, but it speeds convolutions up on the others too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    with _standard_error_held_back() if quiet else contextlib.nullcontext():
        return import_for_good("tensorflow")


def obstacle_to_ipu(threads: int) -> str | None:
    """`threads` are for the emulation, which cannot choose them once the search for hardware has started TensorFlow."""
    tf = load()
    sdk: Any = importlib.import_module(_SDK_MODULE) if importlib.util.find_spec(_SDK_MODULE) else None
    if sdk is None or sdk.__name__ != _SDK_MODULE:  # Our stand-in has a name of its own.
        return "this TensorFlow is not Graphcore's"
    if sdk.utils.running_on_ipu_model():
        return "TF_POPLAR_FLAGS selects the SDK's model of an IPU"
    with contextlib.suppress(RuntimeError):  # It has started already.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    # The SDK has no query for hardware, but configuring fails without any. ON_DEMAND does not attach to a busy IPU.
    config = sdk.config.IPUConfig()
    config.auto_select_ipus = 1
    config.device_connection.type = sdk.config.DeviceConnectionType.ON_DEMAND
    with tf.Graph().as_default():  # In eager mode this would fix TensorFlow's other settings too.
        try:
            config.configure_ipu_system()
        except tf.errors.OpError as error:
            return f"the SDK finds no IPU ({error.message.strip().splitlines()[0]})"
        sdk.config.reset_ipu_configuration()
    return None


def gpu_name() -> str | None:
    config = load().config
    gpus = config.list_physical_devices("GPU")
    return config.experimental.get_device_details(gpus[0]).get("device_name", "a GPU") if gpus else None


def take_gpu(number: int) -> None:
    config = load().config
    gpus = config.list_physical_devices("GPU")
    config.set_visible_devices(gpus[number % len(gpus)], "GPU")


def emulate_on(kind: str, threads: int) -> None:
    """TensorFlow fixes its devices and threads when it first runs, for the rest of the process."""
    config = load().config
    try:
        if kind == "cpu" and config.get_visible_devices("GPU"):
            config.set_visible_devices([], "GPU")
        config.threading.set_intra_op_parallelism_threads(threads)  # An unchanged number is always accepted.
    except RuntimeError as error:
        raise InputError(
            f"TensorFlow has already started in this process, and cannot change to {threads} threads on the {kind}."
        ) from error
    with contextlib.suppress(RuntimeError):  # Once it has started. This one changes no result.
        config.threading.set_inter_op_parallelism_threads(1)
    if kind == "cuda" and not config.get_visible_devices("GPU"):
        raise InputError("TensorFlow has already started in this process without its GPU.")
    if kind == "cuda":
        config.experimental.enable_op_determinism()  # Or a resumed run would not be the unbroken one.
        load().random.set_seed(0)  # That refuses to trace dropout without a seed, though an emulated IPU uses its own.


def portable_system() -> Any:
    from ipu_core.portable.tensorflow._system import system

    return system


def ipu(emulated: bool) -> Any:
    load()
    return importlib.import_module("ipu_core.portable.tensorflow.ipu" if emulated else _SDK_MODULE)


@contextlib.contextmanager
def _standard_error_held_back() -> Iterator[None]:
    """Some of the messages come from C++ before it reads its log level. They are shown only if the import fails."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            original.write(held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
