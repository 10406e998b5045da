"""Running one process's passes under a schedule of torch.distributed.pipelining, which also moves the values."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional, Sequence

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from ipu_core.processes.subgroups import Subgroup

Pass = Callable[[int, "list[Tensor]"], "list[Tensor]"]  # From a micro batch's number and what arrived, what to send.


class Border(NamedTuple):
    """Stand-ins for the contiguous tensors that cross between two processes, in each direction."""

    forward: Sequence[Tensor]
    backward: Sequence[Tensor]


class Schedule:
    """1F1B, or without a backward pass, every micro batch in turn."""

    def __init__(
        self, group: Subgroup, count: int, before: Border, after: Border, forward: Pass, backward: Optional[Pass]
    ) -> None:
        from torch.distributed import pipelining  # Only newer versions of torch have it.

        self._group, self._numbers = group, torch.arange(count)
        is_first, is_last, trains = group.rank == 0, group.rank == group.size - 1, backward is not None
        self._module = module = _Module(
            _padded(before, not is_first, trains), _padded(after, not is_last, trains), forward, backward, group.link
        )
        loss = (torch.empty((), requires_grad=True),) * (trains and is_last)
        stage = _stage_class()(module, group, _arguments(module.before), _arguments(module.after) + loss)
        self._schedule: Any = (
            pipelining.Schedule1F1B(stage, count, loss_fn=lambda outputs, target: outputs[0], scale_grads=False)
            if trains
            else pipelining.ScheduleGPipe(stage, count)
        )

    def run(self) -> None:
        with self._group.communicating("a pipeline's step"), torch.enable_grad():
            try:
                self._schedule.step(number=self._numbers, target=self._numbers, return_outputs=False)
            except RuntimeError:
                if self._module.error is None:
                    raise
        error, self._module.error = self._module.error, None
        if error is not None:
            raise error  # As it was raised. Torch wraps it in one that would pass for a lost connection.


def _padded(border: Border, exists: bool, trains: bool) -> Border:
    """Something must cross in each direction, or neighbours would not wait for each other."""
    if not exists:
        return Border([], [])
    token = [torch.empty(1, device="meta")]
    return Border(border.forward or token, (border.backward or token) if trains else [])


def _arguments(border: Border) -> tuple[Tensor, ...]:
    """Torch makes a buffer like each of these for every micro batch, so they have no memory."""
    values = (like.new_empty(()).expand(like.shape) for like in border.forward)
    return (*values, *(_carrier(like, like.device).requires_grad_() for like in border.backward))


def _carrier(like: Tensor, device: torch.device) -> Tensor:
    """Torch sends back only the gradients of what went forward, and ours need not match that.

    So each value that goes back is the gradient of one of these, which has its shape, takes no memory and is not sent.
    """
    return torch.zeros((), device=device).expand(like.shape)


class _Module(nn.Module):
    def __init__(self, before: Border, after: Border, forward: Pass, backward: Optional[Pass], link: torch.device):
        super().__init__()
        self.before, self.after, self.link = before, after, link
        self.error: Exception | None = None
        self.buffers_in_use: dict[tuple[bool, int], list[Tensor]] = {}  # By direction and micro batch.
        self._passes = {False: forward, True: backward}
        self._anchor = torch.zeros((), device=link, requires_grad=True)  # So that the first process has a backward.

    def forward(self, *arrived: Tensor, number: Tensor) -> tuple[Tensor, ...]:
        if self._passes[True] is None:
            return tuple(self.run(False, int(number)))
        return _Passes.apply(self, int(number), self._anchor, *arrived)

    def run(self, backward: bool, number: int) -> list[Tensor]:
        buffers = self.buffers_in_use.pop((backward, number), [])
        arrived, function = [each.detach() for each in buffers], self._passes[backward]
        assert function
        try:
            with torch.no_grad():
                for buffer in buffers:
                    buffer.set_()  # type: ignore[call-overload]
                leaving = [each.detach().to(self.link) for each in function(number, arrived)]
        except Exception as error:
            self.error = error
            raise
        tokens = self.before.backward if backward else self.after.forward
        return leaving or [torch.zeros(1, device=self.link) for _ in tokens]


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module: _Module, number: int, *arrived: Tensor) -> tuple[Tensor, ...]:
        ctx.module, ctx.number = module, number
        ctx.set_materialize_grads(False)
        leaving = module.run(False, number)
        ctx.mark_non_differentiable(*leaving)
        carriers = [_carrier(like, module.link) for like in module.after.backward]
        return (*leaving, *(carriers or [torch.zeros((), device=module.link)]))  # The last process gives a "loss".

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return (None, None, None, *[None] * len(ctx.module.before.forward), *ctx.module.run(True, ctx.number))


@functools.lru_cache(maxsize=None)
def _stage_class() -> Any:
    from torch.distributed.pipelining import PipelineStage

    class Stage(PipelineStage):
        """Leaves the carriers at home, and gives a buffer memory only from its receipt until its use."""

        submod: _Module

        def __init__(self, module: _Module, members: Subgroup, inputs: Any, outputs: Any) -> None:
            self._members = members
            super().__init__(module, members.rank, members.size, members.link, inputs, outputs, group=self.group)

        @property
        def group(self) -> Any:
            """Not kept, or a model that lives until the exit would keep the group's threads running."""
            return self._members.torch_group

        @group.setter
        def group(self, group: Any) -> None:
            assert group is self.group

        def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[Any]:
            return super().get_fwd_send_ops(fwd_chunk_id)[: len(self.submod.after.forward)]

        def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[Any]:
            receipts = super().get_fwd_recv_ops(fwd_chunk_id)
            return self._with_memory(receipts, self.submod.before.forward, (False, fwd_chunk_id))

        def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[Any]:
            receipts = super().get_bwd_recv_ops(bwd_chunk_id)
            return self._with_memory(receipts, self.submod.after.backward, (True, bwd_chunk_id))

        def _with_memory(self, receipts: list[Any], likes: Sequence[Tensor], key: tuple[bool, int]) -> list[Any]:
            buffers = [each.tensor.set_(each.tensor.new_empty(like.shape)) for each, like in zip(receipts, likes)]
            if buffers:
                self.submod.buffers_in_use[key] = buffers
            return receipts[: len(likes)]

    return Stage
