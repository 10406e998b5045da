"""What the tasks with a target for each token share. A loss is the mean over all of a step's targets."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ipu_core.config import InputError
from ipu_core.data.texts.encoding import IGNORED
from ipu_core.interfaces import Data
from ipu_core.models.text import text_logits

from .base import Task, TaskSettings, training_on_loss
from .packing import Packing, Shape, also_on_shapes, with_segments
from .scores import weight_of
from .weights import micro_batch_scales, row_count

_SLICE_LOGITS = 2**23
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class TokenTask(Task):
    """The device gives each token's loss and best guess. Its logits never reach the host.

    A sample is (inputs, a target for each of its tokens), or a dict in `transformers`' form.
    """

    loss: nn.Module
    name: str  # Its option in conf/task.
    scores: tuple[str, ...]

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings) -> None:
        super().__init__(model, data, settings)
        self.loss = nn.Identity()  # Marks where the loss begins.
        self.packing = Packing(model, data, settings)
        self._source, self._outputs = data.source, 0
        self.check_scores(self.scores, f"task={self.name}")

    def targets_of(self, sample: Mapping[str, Tensor]) -> Tensor:
        """From a batch in `transformers`' form."""
        if "labels" not in sample:
            raise InputError(f"task={self.name} needs `labels` in the samples of {self._source}.")
        return sample["labels"]

    def drawn(
        self, inputs: dict[str, Tensor], targets: Tensor, steps: range | None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """On the host: the batch with what is random in it. Evaluation has no `steps`."""
        return inputs, targets

    def slots(self, length: int, shape: Shape | None) -> int:
        """The most targets that a row can have. The model's head sees no more tokens than these."""
        return length

    def forward(self, inputs: Mapping[str, Tensor], targets: Tensor, scale: Tensor | None = None) -> dict[str, Tensor]:
        logits = self.loss(text_logits(self.model, with_segments(inputs), inputs.get("positions")))
        if logits.shape[:-1] != targets.shape or len(self.classes) not in (0, logits.shape[-1]):
            wanted = (*targets.shape, len(self.classes) or "vocabulary")
            raise InputError(f"task={self.name} needs logits of shape {wanted}, but got {tuple(logits.shape)}.")
        self._outputs = logits.shape[-1]
        losses = _token_losses(logits.flatten(0, 1), targets.long().flatten())
        if scale is not None:
            return training_on_loss({"loss": losses.sum() * scale.reshape(())})
        return {"loss": losses.reshape(targets.shape), "guess": logits.argmax(dim=-1)}

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch["inputs"], batch["targets"], batch["scale"]

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return batch["inputs"], batch["targets"]

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        micro_batch = row_count(batch) // (len(steps) * micro_batches)
        arranged = also_on_shapes(lambda each: self._arranged(each, micro_batch, steps), batch)
        scale = micro_batch_scales(arranged["counts"].double(), len(steps), micro_batches) / micro_batch
        return {"inputs": arranged["inputs"], "targets": arranged["targets"], "scale": scale}

    def evaluation_batch(self, batch: Any, micro_batch: int) -> Any:
        return also_on_shapes(lambda each: self._arranged(each, micro_batch, None), batch)

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        counts, counted = batch["counts"].numpy(), batch["targets"].numpy() != IGNORED
        owners = batch["owners"].numpy()[counted]
        order = np.argsort(owners, kind="stable")
        losses, guesses, targets = (
            x.numpy()[counted][order] for x in (outputs["loss"], outputs["guess"], batch["targets"])
        )
        totals = {"loss": losses, "accuracy": guesses == targets}
        columns = {
            name: np.bincount(owners[order], values, len(counts)).astype(float) for name, values in totals.items()
        }
        ends = np.cumsum(counts)[:-1]
        further = self.text_scores(np.split(guesses, ends), np.split(targets, ends))
        return {**columns, **dict.fromkeys(map(weight_of, columns), counts), **further}

    def text_scores(self, guesses: list[np.ndarray], targets: list[np.ndarray]) -> dict[str, np.ndarray]:
        """More columns, from each text's counted tokens in order."""
        return {}

    def plan_note(self) -> str:
        return self.packing.note()

    def _arranged(self, batch: Any, micro_batch: int, steps: range | None) -> dict[str, Any]:
        inputs, targets = self.drawn(*self._as_pair(batch), steps)
        wrong = targets[(targets != IGNORED) & ((targets < 0) | (targets >= (self._outputs or 2**62)))]
        if len(wrong):
            raise InputError(f"{self._source} has the target {wrong[0].item()}, for which the model has no output.")
        counts, owners = (targets != IGNORED).sum(dim=1), torch.arange(len(targets))[:, None].expand_as(targets)
        shape = self.packing.shape(micro_batch, steps is not None)
        if shape:
            packed = self.packing.pack(inputs, micro_batch, shape)
            inputs, targets, owners = packed.inputs, packed.moved(targets, IGNORED), packed.owners
        slots = self.slots(targets.shape[1], shape)
        if slots < targets.shape[1]:
            positions = torch.sort((targets == IGNORED).int(), dim=1, stable=True).indices[:, :slots].contiguous()
            inputs, targets, owners = (
                {**inputs, "positions": positions},
                *(x.gather(1, positions) for x in (targets, owners)),
            )
        return {"inputs": inputs, "targets": targets, "owners": owners.contiguous(), "counts": counts}

    def _as_pair(self, batch: Any) -> tuple[dict[str, Tensor], Tensor]:
        first, targets = batch if isinstance(batch, (tuple, list)) and len(batch) == 2 else (batch, None)
        sample = first if isinstance(first, Mapping) else {"input_ids": first}
        ids = sample.get("input_ids")
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or self.pixels is not None:
            raise InputError(
                f"task={self.name} needs tokens, unlike the samples of {self._source}. Use data=text or "
                "data=text_mini, or a Dataset of dicts with input_ids."
            )
        targets = self.targets_of(sample) if targets is None else targets
        if not isinstance(targets, Tensor) or targets.shape != ids.shape or targets.is_floating_point():
            raise InputError(
                f"task={self.name} needs an integer target for each token, unlike those of {self._source}."
            )
        return {name: sample[name] for name in _INPUTS if name in sample}, targets.long()


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """In float32, and a slice of the tokens at a time, since an IPU cannot hold three copies of GPT-2's logits."""
    tokens = max(1, _SLICE_LOGITS // logits.shape[1])
    slices = zip(logits.split(tokens), targets.split(tokens)) if tokens < len(logits) else [(logits, targets)]
    return torch.cat([F.cross_entropy(some.float(), theirs, reduction="none") for some, theirs in slices])
