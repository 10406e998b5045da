"""Running a training graph on given weights with no update, and noting what each rounding does. PopTorch has none."""

from __future__ import annotations

import dataclasses
import inspect
import math
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, fx, nn

from ipu_core.formats import FLOAT16, Format
from ipu_core.numerics import Tally
from ipu_core.numerics.scaled import in_units_of_scale

from ._arguments import Arguments
from ._compiler.graphs import aten, held_dtype, is_view, kind_of, operations
from ._compiler.lower import lower
from ._compiler.partials import SITE_STRIDE
from ._compiler.trace import trace
from ._host_settings import without_host_settings
from ._module_state import ModuleState
from ._runtime.arithmetic import Arithmetic
from .options import Options

LEAST_EXPONENT = -127  # That of `Rounding.exponents[0]`, which also counts float32's denormals.
_CPU = torch.device("cpu")


@dataclasses.dataclass
class Rounding:
    """What happened at one site, over all the batches."""

    module: str
    kind: str  # "activations", "gradients" or "weights"
    format: Format
    is_operand: bool = False  # Of a matmul or convolution, in one of `precision.products`.
    is_scaled: bool = False
    tally: Tally = dataclasses.field(default_factory=Tally)
    highest: float = 0.0  # The largest finite magnitude before rounding.
    exponents: Tensor = dataclasses.field(default_factory=lambda: torch.zeros(256, dtype=torch.int64))
    squared_error: float = 0.0
    squared_size: float = 0.0

    @property
    def error(self) -> float:
        """Relative to the values' norm. It is near 1 where they overflow or underflow as a whole."""
        return math.sqrt(self.squared_error / self.squared_size) if self.squared_size else 0.0

    def note(self, exact: Tensor, rounded: Tensor) -> None:
        if exact.numel():
            exact = exact.nan_to_num(0.0).double()
            self.highest = max(self.highest, exact.abs().max().item())
            self.squared_size += exact.norm().item() ** 2
            self.squared_error += (rounded.nan_to_num(0.0) - exact).norm().item() ** 2

    def count_exponents(self, values: Tensor) -> None:
        magnitudes = values.reshape(-1).view(torch.int32) & 0x7FFFFFFF
        self.exponents += torch.bincount(magnitudes >> 23, minlength=256)
        self.exponents[0] -= (magnitudes == 0).sum()


class Replay:
    """The model's modules must mark their scopes, and the options must emulate."""

    def __init__(self, model: nn.Module, inputs: Sequence[Any], options: Options) -> None:
        self._state = ModuleState(model)
        self._arguments = Arguments(inspect.signature(model.forward), inputs, {}, 1, "1")
        with without_host_settings(_CPU, tracing=True):
            self._trace = trace(model, self._state, self._arguments, options, training=True)
        self._probe = _Probe(options, list(map(_responsible, operations(self._trace.graph))))
        self._function = lower(self._trace, options, self._probe, _CPU, False, ())

    def watch(self, exponents: bool) -> dict[int, Rounding]:
        """Start anew. Returns what later runs fill in, by site, in the order of execution."""
        self._probe.sites, self._probe.counts_exponents = {}, exponents
        return self._probe.sites

    def run(
        self, weights: Mapping[Tensor, Tensor], inputs: Sequence[Any], loss_scale: float, seed: int
    ) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
        """The outputs, and each parameter's scaled gradient. `weights` has values in place of the model's tensors."""
        own, traced = self._state.tensors(), self._trace
        given = [*(weights.get(each, each) for each in own), *self._arguments.tensors_of(inputs, {})]
        changed = {*traced.changed_state, *(len(own) + index for index in traced.changed_inputs)}
        held = [
            tensor.detach().to(held_dtype(like.dtype), copy=index in changed).contiguous()
            for index, (tensor, like) in enumerate(zip(given, [*traced.state, *traced.inputs]))
        ]
        constants = [each.to(held_dtype(each.dtype)) for each in traced.constants]
        self._probe.begin_micro_batches(seed, [0])
        with torch.no_grad(), without_host_settings(_CPU), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # So that dropout is the same in every precision.
            results = self._function(*held, torch.tensor(float(loss_scale)), *constants)
        count = len(traced.outputs)
        return list(results[:count]), {own[index]: each for index, each in zip(traced.trained, results[count:])}


def _responsible(node: fx.Node) -> str:
    """A cast is made for the module that takes its result, and holding that one wider is what spares it."""
    if kind_of(node) is aten._to_copy:
        user = node
        while user.users and (user is node or is_view(user) or kind_of(user) is aten._to_copy):
            user = next(iter(user.users))
        node = user if user.op == "call_function" and user.meta.get("scope") else node
    scope = node.meta.get("scope")
    return (scope and scope.module) or ""


class _Probe(Arithmetic):
    def __init__(self, options: Options, modules: list[str]) -> None:
        super().__init__(options, seed=0)
        self.sites: dict[int, Rounding] = {}
        self.counts_exponents = False
        self._modules = modules
        self._counting = Tally()

    def round(
        self, value: Tensor, site: int, is_gradient: bool, nearest: bool, name: str, format: Format = FLOAT16
    ) -> Tensor:
        record, exact = self._begin(site, "gradients" if is_gradient else "activations", format), value.clone()
        rounded = super().round(value, site, is_gradient, nearest, name, format)
        record.note(exact, rounded)
        if self.counts_exponents:
            record.count_exponents(exact)
        return rounded

    def round_operand(self, site: int, role: str, format: Format, value: Tensor, axis: int) -> Tensor:
        record, scaling = self._begin(site, role, format), self.scaling_of(format)
        record.is_operand, record.is_scaled = True, bool(format.block) or scaling != "none"
        rounded = super().round_operand(site, role, format, value, axis)
        record.note(value, rounded)
        if self.counts_exponents:
            record.count_exponents(in_units_of_scale(value.movedim(axis, -1), format, scaling))
        return rounded

    def multiply(self, product: Callable[..., Tensor], site: int, is_gradient: bool, *operands: Any) -> Tensor:
        """The exact sums are never made, so only the counts can tell of an error."""
        record = self._begin(site, "gradients" if is_gradient else "activations", FLOAT16)
        rounded = super().multiply(product, site, is_gradient, *operands)
        record.highest = max(record.highest, rounded.nan_to_num(0.0).abs().max().item())
        record.squared_error = record.tally.saturated + record.tally.flushed
        record.squared_size = record.tally.seen
        if self.counts_exponents:
            record.count_exponents(rounded)
        return rounded

    def _begin(self, site: int, kind: str, format: Format) -> Rounding:
        if site not in self.sites:
            self.sites[site] = Rounding(self._modules[site % SITE_STRIDE], kind, format)
        self._counting = self.sites[site].tally
        return self.sites[site]

    def _tally(self, is_gradient: bool) -> Tally:
        return self._counting

    def _operand_tally(self, format: Format) -> Tally:
        return self._counting
