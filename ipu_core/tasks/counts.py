"""Noticing that a user's loss divides by a count that depends on the data.

Such a loss weighs each micro batch equally, whatever its count, so the update depends on how the batch is cut. And a
count of 0 gives NaN.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

_SUMS = ("sum", "count_nonzero", "nansum")
_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_USUAL_IGNORE_INDEX = -100

_log = logging.getLogger(__name__)


class Counts:
    """In a task with weights, a count of 0 is made harmless. In one without, the division draws a warning."""

    def __init__(self, source: str, is_weighted: bool) -> None:
        self.is_weighted = is_weighted
        self.may_ignore_targets = False  # The loss would skip targets of -100, if the data had any.
        self._source = source
        self._has_warned = False

    @contextlib.contextmanager
    def watching(self, batch: Any, model: nn.Module | None) -> Iterator[None]:
        """Around a training step as it is traced. Without `model`, only a count over the whole batch is reported."""
        mode = _Watch(self, batch, in_model=model is None)
        with contextlib.ExitStack() as hooks:
            if model is not None:  # A model that pools its tokens divides by a count too, and rightly.
                hooks.enter_context(model.register_forward_pre_hook(lambda *_: setattr(mode, "in_model", True)))
                hooks.enter_context(model.register_forward_hook(lambda *_: setattr(mode, "in_model", False)))
            with mode:
                yield

    def check_batch(self, batch: Any) -> None:
        """On the host."""
        if self.may_ignore_targets and not self._has_warned:
            integers = (each for each in tree_flatten(batch)[0] if each.dtype in (torch.int32, torch.int64))
            if any(not each.is_meta and (each == _USUAL_IGNORE_INDEX).any() for each in integers):
                self.warn(f"the targets that are not {_USUAL_IGNORE_INDEX}, its ignore_index")

    def warn(self, counted: str) -> None:
        if not self._has_warned and not self.is_weighted:
            self._has_warned = True
            _log.warning(
                f"Warning: the loss of {self._source} divides by a count that depends on the data ({counted}). So it "
                "is not the weighted mean over the global batch, it may change with ipu.micro_batch, and a count of 0 "
                "gives NaN. Add a method sample_weights(batch) that gives each sample's count: see Weighted losses in "
                "docs/tasks.md."
            )


class _Watch(TorchFunctionMode):
    def __init__(self, counts: Counts, batch: Any, in_model: bool) -> None:
        super().__init__()
        self.in_model = in_model
        self._counts = counts
        # By id. They hold the tensors, so that no id is used again.
        self._from_data = {id(each): each for each in tree_flatten(batch)[0]}
        self._sums: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("reduction") == "mean":
            return self._mean_over_targets(func, args, kwargs)
        if name in _DIVISIONS and len(args) == 2 and id(args[1]) in self._sums and args[0].requires_grad:
            args = args[0], self._divisor(args[1])
        result = func(*args, **kwargs)
        inputs = {id(each) for each in tree_flatten((args, kwargs))[0]}
        if not inputs.isdisjoint(self._from_data):
            for each in (each for each in tree_flatten(result)[0] if isinstance(each, Tensor)):
                self._from_data[id(each)] = each
                if not each.requires_grad and (name in _SUMS or not inputs.isdisjoint(self._sums)):
                    self._sums[id(each)] = each
        return result

    def _divisor(self, count: Tensor) -> Tensor:
        if not (self.in_model and count.dim()):
            self._counts.warn("a sum over its batch")
        return count + (count == 0).to(count.dtype) if self._counts.is_weighted else count

    def _mean_over_targets(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
        targets, ignored = args[1], kwargs["ignore_index"]
        if targets.is_floating_point() or kwargs.get("weight") is not None:
            return func(*args, **kwargs)
        if self._counts.is_weighted:
            count = (targets != ignored).float().sum().clamp(min=1)
            return func(*args, **{**kwargs, "reduction": "sum"}) / count
        if ignored == _USUAL_IGNORE_INDEX:
            self._counts.may_ignore_targets = True
        else:
            self._counts.warn(f"the targets that are not {ignored}, its ignore_index")
        return func(*args, **kwargs)
