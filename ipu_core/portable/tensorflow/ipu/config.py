"""`IPUConfig`: how many IPUs there are, and how they do arithmetic."""

from __future__ import annotations

import copy
import difflib
import enum
import operator
import os
from typing import Any

import tensorflow as tf

from ipu_core import processes
from ipu_core.portable import strict

from .._system import reserved, system, uses_ipu_model
from ._config_fields import HARDWARE_FIELDS, MergeRemoteBuffersBehaviour, SchedulingAlgorithm, SelectionOrder

__all__ = [
    "DeviceConnectionType",
    "IPUConfig",
    "MergeRemoteBuffersBehaviour",
    "SchedulingAlgorithm",
    "SelectionOrder",
    "StochasticRoundingBehaviour",
    "configure_ipu_system",
    "reset_ipu_configuration",
]


class StochasticRoundingBehaviour(enum.Enum):
    OFF = 0
    ON = 1
    REPLICA_IDENTICAL_ONLY = 2

    @staticmethod
    def from_bool(value: bool) -> StochasticRoundingBehaviour:
        return StochasticRoundingBehaviour.ON if value else StochasticRoundingBehaviour.OFF


class DeviceConnectionType(enum.Enum):
    ALWAYS = 0
    ON_DEMAND = 1
    PRE_COMPILE = 2
    NEVER = 3


class _Category:
    """Its fields are those it is made with, and each keeps the type of its default."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(copy.deepcopy(fields))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise self._unknown(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self):
            raise self._unknown(name)
        if isinstance(vars(self)[name], _Category):
            raise ValueError(f"{name} is a category of IPUConfig. Set its fields, one by one.")
        vars(self)[name] = _checked(name, value, vars(self)[name])

    def _unknown(self, name: str) -> ValueError:
        (nearest,) = difflib.get_close_matches(name, vars(self), n=1, cutoff=0)
        return ValueError(f"IPUConfig has no field {name!r} here. Did you mean {nearest!r}?")


class IPUConfig(_Category):
    def __init__(self) -> None:
        flags = dict.fromkeys(("inv", "div0", "oflo", "nanoo", "set_all"), False)
        super().__init__(
            auto_select_ipus=[],
            select_ipus=[],
            floating_point_behaviour=_Category(esr=StochasticRoundingBehaviour.OFF, **flags),
            matmuls=_Category(poplar_options={}),
            convolutions=_Category(poplar_options={}),
            experimental=_Category(
                enable_prng_stability=False, multi_replica_distribution=_Category(process_count=0, process_index=0)
            ),
            device_connection=_Category(type=DeviceConnectionType.ALWAYS),
        )
        for path, default in HARDWARE_FIELDS.items():
            *categories, name = path.split(".")
            owner = self
            for category in categories:
                owner = vars(owner).setdefault(category, _Category())
            vars(owner)[name] = copy.copy(default)

    def configure_ipu_system(self, device: str = "cpu") -> None:
        if self.auto_select_ipus and _as_tuple(self.select_ipus):
            raise ValueError("Set auto_select_ipus or select_ipus, not both.")
        connection = self.device_connection.type
        if connection in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER):
            raise NotImplementedError(f"{connection} compiles executables for real IPUs, which needs Graphcore's SDK.")
        ipus = _as_tuple(self.auto_select_ipus) or (1,) * len(_as_tuple(self.select_ipus))
        if min(ipus, default=1) < 1:
            raise ValueError(f"auto_select_ipus={self.auto_select_ipus}: a device needs at least one IPU.")
        for count in (count for count in ipus if count != reserved(count) and not uses_ipu_model()):
            message = (
                f"auto_select_ipus asks for {count} IPUs, but a device has a power of two, such as {reserved(count)}."
            )
            strict.breach("tensorflow IPU count", tf.errors.FailedPreconditionError(None, None, message))
        floats, everything = self.floating_point_behaviour, self.floating_point_behaviour.set_all
        rounding = StochasticRoundingBehaviour.ON if everything else floats.esr
        for path in (*HARDWARE_FIELDS, "matmuls.poplar_options", "convolutions.poplar_options"):
            system.hardware[f"IPUConfig.{path}"] = copy.copy(operator.attrgetter(path)(self))
        # On a GPU, float32 would have float16's precision, and a convolution other bits each time.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        os.environ.setdefault("TF_CUDNN_DETERMINISTIC", "1")
        _join_processes(self.experimental.multi_replica_distribution)
        system.is_configured = True
        system.change(
            ipus=ipus,
            stochastic=rounding is not StochasticRoundingBehaviour.OFF,
            stochastic_only_if_identical=rounding is StochasticRoundingBehaviour.REPLICA_IDENTICAL_ONLY,
            stable_replicas=self.experimental.enable_prng_stability,
            nan_on_overflow=floats.nanoo or everything,
            trap_invalid=floats.inv or everything,
            trap_division=floats.div0 or everything,
            trap_overflow=floats.oflo or everything,
            half_matmul_partials=_has_half_partials(self.matmuls.poplar_options),
            half_convolution_partials=_has_half_partials(self.convolutions.poplar_options),
        )


def configure_ipu_system(config: IPUConfig, device: str = "cpu", reset_configuration: bool = True) -> None:
    if not reset_configuration and system.settings.ipus:
        raise RuntimeError("The IPUs have already been configured, and reset_configuration is False.")
    config.configure_ipu_system(device)


def reset_ipu_configuration() -> None:
    IPUConfig().configure_ipu_system()
    system.is_configured = False


def _join_processes(distribution: _Category) -> None:
    index, count = distribution.process_index, distribution.process_count
    if count:
        group = processes.join()
        if (index, count) != (group.rank, group.size):
            raise ValueError(
                f"multi_replica_distribution names process {index} of {count}, but this was started as process "
                f"{group.rank} of {group.size}. Use a launcher, and popdist.tensorflow.set_ipu_config(config)."
            )
        system.change(process=index, processes=count)


def _checked(name: str, value: Any, previous: Any) -> Any:
    if name == "esr" and isinstance(value, bool):
        return StochasticRoundingBehaviour.from_bool(value)
    if name.endswith("select_ipus"):
        wanted, fits = "an int or a list of ints", all(type(each) is int for each in _as_tuple(value))
    elif isinstance(previous, dict):
        wanted = "a dict of strings to strings"
        fits = isinstance(value, dict) and all(isinstance(each, str) for pair in value.items() for each in pair)
    else:
        wanted, fits = (
            f"a {type(previous).__name__}",
            isinstance(value, (int, float) if type(previous) is float else type(previous)),
        )
    if not fits:
        raise TypeError(f"IPUConfig's {name} must be {wanted}, not {value!r}.")
    return value


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (list, tuple, range)) else (value,)


def _has_half_partials(options: dict[str, str]) -> bool:
    partials = options.get("partialsType", "float")
    if partials not in ("half", "float"):
        raise ValueError(f'partialsType must be "half" or "float", not {partials!r}.')
    return partials == "half"
