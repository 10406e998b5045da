"""Number formats as values, and the one place that chooses a format for each role in a run."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from typing import Any, Mapping, NamedTuple

OPERANDS = ("activations", "weights", "gradients")
IEEE_STYLE = "eXmY, with X from 2 to 8 and Y from 1 to 23"


@dataclasses.dataclass(frozen=True)
class Format:
    """A floating-point format with subnormals. In a block format, the first fields describe one element."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: float
    negative_zero: bool = True
    block: int = 0  # How many elements share a scale of 8 bits.
    scale_rule: str = ""  # How a block's scale is chosen: "floor", "rceil" or "nvfp4".

    def __hash__(self) -> int:
        return hash(self.name)  # Every rounding looks its format up.

    @property
    def bits(self) -> float:
        """For each element, with its share of a block's scale."""
        return 1 + self.exponent_bits + self.mantissa_bits + (8 / self.block if self.block else 0)

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def least(self) -> float:
        return self.least_normal * 2.0**-self.mantissa_bits

    @property
    def is_native(self) -> bool:
        """Whether PopTorch has it. The others exist only in emulation."""
        return self in (FLOAT32, FLOAT16)

    @property
    def takes_tensor_scale(self) -> bool:
        return not self.block and self.bits <= 8

    def dtype(self, framework: Any) -> Any:
        """`framework` is the module `torch` or `tensorflow`. While a model is traced, half stands for any format."""
        return framework.float32 if self == FLOAT32 else framework.float16


def _ieee(name: str, exponent_bits: int, mantissa_bits: int) -> Format:
    bias = 2 ** (exponent_bits - 1) - 1
    return Format(name, exponent_bits, mantissa_bits, bias, (2 - 2.0**-mantissa_bits) * 2.0**bias)


FLOAT32, FLOAT16, BFLOAT16 = _ieee("float32", 8, 23), _ieee("float16", 5, 10), _ieee("bfloat16", 8, 7)
_SCALARS = (
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    Format("float8_e4m3fn", 4, 3, 7, 448.0),
    Format("float8_e4m3fnuz", 4, 3, 8, 240.0, negative_zero=False),
    _ieee("float8_e5m2", 5, 2),
    Format("float8_e5m2fnuz", 5, 2, 16, 57344.0, negative_zero=False),
    Format("float6_e2m3fn", 2, 3, 1, 7.5),
    Format("float6_e3m2fn", 3, 2, 3, 28.0),
    Format("float4_e2m1fn", 2, 1, 1, 6.0),
)
FORMATS = {each.name: each for each in _SCALARS}
for _name, _element in {"mxfp8": "float8_e4m3fn", "mxfp6": "float6_e2m3fn", "mxfp4": "float4_e2m1fn"}.items():
    for _full, _rule in ((_name, "floor"), (f"{_name}_rceil", "rceil")):
        FORMATS[_full] = dataclasses.replace(FORMATS[_element], name=_full, block=32, scale_rule=_rule)
FORMATS["nvfp4"] = dataclasses.replace(FORMATS["float4_e2m1fn"], name="nvfp4", block=16, scale_rule="nvfp4")


def find_format(name: Any) -> Format | None:
    """None if there is no such format. `e5m10` is float16, and so on."""
    if not isinstance(name, str):
        return None
    widths = re.fullmatch(r"e([2-8])m([1-9]|1[0-9]|2[0-3])", name)
    if not widths:
        return FORMATS.get(name)
    made = _ieee(name, int(widths[1]), int(widths[2]))
    return next((each for each in _SCALARS if dataclasses.replace(made, name=each.name) == each), made)


def format_named(name: str) -> Format:
    found = find_format(name)
    if found is None:
        raise ValueError(f"Unknown format {name!r}. Choose from {', '.join(FORMATS)}, or {IEEE_STYLE}.")
    return found


class Operands(NamedTuple):
    """What the operands of matmuls and convolutions are rounded to. None leaves one as it was computed."""

    activations: Format | None = None
    weights: Format | None = None
    gradients: Format | None = None


class LayerFormats(NamedTuple):
    compute: Format
    weights: Format
    products: Operands = Operands()

    @property
    def narrow(self) -> Format:
        """What a half tensor stands for here."""
        return FLOAT16 if self.compute == FLOAT32 else self.compute


class Emulation(NamedTuple):
    """All that PopTorch's dtypes and options cannot say about a model's formats."""

    default: LayerFormats  # Of whatever is not marked as another layer's.
    accumulators: Format = FLOAT16  # What half stands for in the optimiser's types.
    momentum: Format = FLOAT16
    scaling: str = "none"  # Of each operand in a scalar format: "none", "power_of_two" or "exact".
    history: int = 0  # A scale follows the largest magnitude of so many steps. 0 takes the tensor's own.
    stochastic: tuple[str, ...] = OPERANDS  # The operands to which stochastic rounding applies.


def format_for(precision: Any, role: str) -> Format:
    """`precision` is the config's section. The roles are its keys compute, weights, accumulators and momentum."""
    return format_named(getattr(precision, role))


def layer_patterns(layers: Mapping[Any, Any] | None) -> dict[str, Any]:
    """`precision.layers` with one level. Hydra reads `+precision.layers.head.norm=...` as two."""
    flat = {}
    for key, value in (layers or {}).items():
        below = {f"{key}.{rest}": each for rest, each in layer_patterns(value).items()} if type(value) is dict else {}
        flat.update(below or {str(key): value})
    return flat


def matches(pattern: str, module: str) -> bool:
    """A leading slash is dropped. It keeps a name such as 1.10 from being read as a number."""
    return fnmatch.fnmatchcase(module, pattern.lstrip("/"))


def layer_formats(precision: Any, module: str | None = None) -> LayerFormats:
    """Of the module of that name, or without one the run's own.

    A module follows the nearest of itself and its parents that a pattern matches, and of several the most specific.
    """
    names = (getattr(precision.products, role) for role in OPERANDS)
    products = Operands(*(name and format_named(name) for name in names))
    formats = LayerFormats(format_for(precision, "compute"), format_for(precision, "weights"), products)
    patterns = layer_patterns(precision.layers)
    parts = module.split(".") if module else []
    for depth in range(len(parts) + 1) if patterns and module is not None else ():
        # A pattern counts only where it first matches, or `layers.*` would undo `layers.1` for that one's children.
        found = {key: patterns.pop(key) for key in list(patterns) if matches(key, ".".join(parts[:depth]))}
        if found:
            chosen = format_named(found[max(found, key=_specificity)])
            blocked = formats._replace(products=Operands(chosen, chosen, chosen))
            formats = blocked if chosen.block else LayerFormats(chosen, chosen)
    return formats


def _specificity(pattern: str) -> tuple[int, int, str]:
    wildcards = sum(map(pattern.count, "*?["))
    return len(pattern.lstrip("/")) - wildcards, -wildcards, pattern


def beyond_poptorch(precision: Any) -> list[str]:
    """The settings that exist only in emulation, as the command line spells them."""
    roles = [role for role in ("compute", "weights", "accumulators", "momentum") if getattr(precision, role) != "auto"]
    settings = {role: getattr(precision, role) for role in roles if not format_for(precision, role).is_native}
    settings.update({f"products.{role}": getattr(precision.products, role) for role in OPERANDS})
    layers = layer_patterns(precision.layers)
    settings.update({f"layers.{key}": name for key, name in layers.items() if not format_named(name).is_native})
    return [f"precision.{key}={name}" for key, name in settings.items() if name]
