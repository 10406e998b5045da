"""Getting a call's inputs to the device, with a first dimension that counts the replicas' micro batches."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ...popart import SyntheticDataMode
from .._compiler.graphs import held_dtype
from .._compiler.trace import Trace
from .._logging import logger
from ..enums import CommGroupType
from ..options import Options


class Inputs:
    def __init__(self, trace: Trace, options: Options, seed: int, device: torch.device) -> None:
        self._like = trace.inputs
        self._changed = trace.changed_inputs
        self._device = device
        self._count = options._input_micro_batches()
        self._sources = _sources(options) if options.input_group_size > 1 else None
        self._synthetic: list[Tensor] | None = None
        if options.synthetic_data_mode:
            logger.warning("Synthetic data replaces this model's inputs, so its outputs mean nothing.")
            generator = torch.Generator().manual_seed(seed % 2**63)
            self._synthetic = [_noise(like, self._count, options.synthetic_data_mode, generator) for like in self._like]

    def upload(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        batches = [self._upload(index, each) for index, each in enumerate(self._synthetic or inputs)]
        return batches if self._sources is None else [batch[self._sources] for batch in batches]

    def write_back(self, batches: list[Tensor], inputs: Sequence[Tensor]) -> None:
        """Give the caller what `forward` changed in place. The first replica of a group speaks for it."""
        for index in () if self._synthetic else self._changed:
            batch = batches[index]
            if self._sources is not None:
                batch = batch[[self._sources.index(source) for source in range(self._count)]]
            inputs[index].detach().copy_(batch.view(inputs[index].shape))

    def _upload(self, index: int, tensor: Tensor) -> Tensor:
        like = self._like[index]
        if tensor.dtype == torch.int64:
            tensor = tensor.int()  # The IPU is sent only the low 32 bits.
        tensor = tensor.detach().to(self._device, held_dtype(like.dtype), copy=index in self._changed)
        return tensor.contiguous().view(self._count, *like.shape)


def _sources(options: Options) -> list[int]:
    """For each micro batch that a replica runs, its number among those that the host sends."""
    replicas, size = options.replication_factor, options.input_group_size
    groups = replicas // size
    consecutive = options.input_cgt is CommGroupType.Consecutive
    within = [replica // size if consecutive else replica % groups for replica in range(replicas)]
    return [first + group for first in range(0, options._input_micro_batches(), groups) for group in within]


def _noise(like: Tensor, count: int, mode: int, generator: torch.Generator) -> Tensor:
    """Integers are zeros, since any other number may be a label or an index that is out of range."""
    shape = (count, *like.shape)
    if mode == SyntheticDataMode.Zeros or not like.is_floating_point():
        return torch.zeros(shape, dtype=like.dtype)
    draw = torch.randn if mode == SyntheticDataMode.RandomNormal else torch.rand
    return draw(shape, generator=generator).to(like.dtype)
