"""The SDK's rules for a model's buffers."""

from __future__ import annotations

from typing import Iterator, Sequence

from torch import Tensor, nn

from ...strict import Breach


def state_breaches(model: nn.Module, changed: Sequence[Tensor]) -> Iterator[Breach]:
    """`changed` has the buffers that `forward` changes in place."""
    seen: dict[int, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, buffer in module.named_buffers(recurse=False):
            name = f"{prefix}.{key}".lstrip(".")
            if key not in module._non_persistent_buffers_set and seen.setdefault(id(buffer), name) != name:
                problem = f"The buffer {seen[id(buffer)]} is also {name}, but PopTorch can tie only parameters."
                yield Breach("tied buffer", f"{problem} Register it, or its module, under one name.")
            # Batch norm's count changes no result unless the layer has no momentum.
            is_idle = key == "num_batches_tracked" and getattr(module, "momentum", None) is not None
            if not buffer.is_floating_point() and not is_idle and any(buffer is each for each in changed):
                problem = f"forward changes {name}, but PopTorch compiles a buffer of {buffer.dtype} in as a constant."
                yield Breach("integer buffer", f"{problem} Use a floating-point one, or give batch norm a momentum.")
