"""The keys whose values are number formats."""

from __future__ import annotations

from typing import Any

from ipu_core.formats import FORMATS, IEEE_STYLE, find_format

from .rules import Rule

_SCALARS = ", ".join(name for name, each in FORMATS.items() if not each.block)
_BLOCKS = ", ".join(name for name, each in FORMATS.items() if each.block)


def _is_scalar(name: Any) -> bool:
    found = find_format(name)
    return found is not None and not found.block


def _maps_to_formats(layers: Any) -> bool:
    return type(layers) is dict and all(
        type(key) in (str, int) and (find_format(value) is not None or (value and _maps_to_formats(value)))
        for key, value in layers.items()
    )


SCALAR_FORMAT = Rule(f"a scalar format ({_SCALARS}, or {IEEE_STYLE})", _is_scalar)
ANY_FORMAT = Rule(f"{SCALAR_FORMAT.description} or a block format ({_BLOCKS})", lambda name: bool(find_format(name)))
LAYER_FORMATS = Rule(
    "a map such as {head:float32}, from patterns of module names (write a name like 1.2 as /1.2) to "
    + ANY_FORMAT.description,
    lambda layers: layers is None or _maps_to_formats(layers),
)
