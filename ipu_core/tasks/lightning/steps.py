"""A LightningModule's steps, traced for the device and played back on the host."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ipu_core.config import InputError
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import defines, package_of, replacing

from ..base import Task, TaskSettings, training_on_loss
from ..user_steps import StepExtras
from ..weights import row_count
from .class_weights import ClassWeights
from .host_calls import deferring_host_calls, metrics_in
from .logged import Logged, reduction
from .tape import Deferred, Tape
from .traced_state import TracedState

STEPS = ("training_step", "validation_step", "test_step")
_TRANSFERS = ("on_before_batch_transfer", "on_after_batch_transfer")


class LightningSteps(Task):
    needs_lightning = True

    def __init__(self, model: nn.Module, data: Data, settings: TaskSettings, source: str) -> None:
        model.training = True  # Lightning reads the top module's flag to tell training from validation.
        super().__init__(model, data, settings)
        self.source, self.logged = source, Logged(model)
        self.tape = Tape(source)  # That of the step that was traced last.
        self.schedulers: list[Any] = []  # Lightning's `LRSchedulerConfig`s.
        self.traced = TracedState(model, source)
        self._data = data
        self._extras = StepExtras(model, model.training_step, self.prepared, source)  # type: ignore[arg-type]
        owners = ((data.datamodule, "LightningDataModule"), (model, "LightningModule"))
        found = ([getattr(each, hook) for each, base in owners if defines(each, hook, base)] for hook in _TRANSFERS)
        self._transfers = [hooks[0] for hooks in found if hooks]
        for metric in metrics_in(model).values():
            vars(metric)["distributed_available_fn"] = bool  # False: every process plays every batch.

    def step_for(self, split: str) -> str | None:
        """None if the split is not scored."""
        if split == "train":  # Even in a plan, which may have no samples.
            return STEPS[0]
        steps = {"val": STEPS[1:2], "test": STEPS[:0:-1]}[split]
        return next((each for each in steps if getattr(self._data, split) and defines(self.model, each)), None)

    def plan_note(self) -> str:
        lacking = [
            f"no {step}, so the {name} data is not scored"
            for split, name, step in (("val", "validation", "validation_step"), ("test", "test", "test_step"))
            if getattr(self._data, split) and not self.step_for(split)
        ]
        if not self._data.val:
            lacking.append("no validation data")
        if defines(self.model, "train_dataloader") and self._data.source != self.source:
            lacking.append(f"{self._data.source} replaces its loaders")
        return "; ".join(["The module's own steps", *lacking])

    def forward(self, step: str, batch: Any) -> dict[str, Any]:
        """For the planner. In a run, Lightning calls the steps of `lightning_module`."""
        return self.trace(step, batch, torch.zeros(1, dtype=torch.int64))

    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        return "training_step", batch

    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        return "validation_step", batch

    def training_batch(self, batch: Any, steps: range, micro_batches: int) -> Any:
        if self._transfers:
            leaves, structure = tree_flatten(batch)
            pieces = zip(*(each.chunk(len(steps) * micro_batches) for each in leaves))
            batch = joined([self.evaluation_batch(tree_unflatten(list(each), structure), 0) for each in pieces])
        return self._extras.attach(batch, steps, micro_batches)

    def evaluation_batch(self, batch: Any, micro_batch: int) -> Any:
        """Takes one micro batch."""
        for hook in self._transfers:
            batch = hook(list(batch) if type(batch) is tuple else batch, 0)  # torch's loaders give a list.
            batch = tuple(batch) if type(batch) is list else batch
        return batch

    def weight_of(self, batch: Any) -> float:
        """That of a validation batch in the scores."""
        return self._extras.total_weight(batch)

    def users_batch(self, batch: Any) -> Any:
        """A training batch without what `training_batch` has added."""
        return self._extras.detach(batch)[0]

    @contextlib.contextmanager
    def lightning_module(self, optimizer: Any) -> Iterator[Any]:
        """The user's module itself, so that all its hooks run."""
        model = self.model
        own: Any = type(model)

        def stand_in(step: str) -> Any:
            return lambda batch, batch_idx: self.trace(step, batch, batch_idx)

        def on_train_batch_start(batch: Any, batch_idx: int) -> None:
            if own.on_train_batch_start(model, self.users_batch(batch), batch_idx) == -1:
                raise InputError(
                    f"{self.source}.on_train_batch_start returned -1, but a run cannot cut an epoch short."
                )

        def on_train_batch_end(outputs: Any, batch: Any, batch_idx: int) -> None:
            own.on_train_batch_end(model, outputs, self.users_batch(batch), batch_idx)

        def setup(stage: str) -> None:
            if stage == "test":  # The model was set up to fit when it was built.
                before = list(model.parameters())
                own.setup(model, stage)
                if {*map(id, before)} != {*map(id, model.parameters())}:
                    raise InputError(f'{self.source}.setup replaces trained layers. Make them only if stage == "fit".')

        schedulers = [vars(each) for each in self.schedulers]
        hooks = {step: stand_in(step) for step in STEPS if defines(model, step)}
        hooks.update({each.__name__: each for each in (on_train_batch_start, on_train_batch_end, setup)})
        hooks.update(_inherited(model, "LightningModule", "prepare_data", "configure_model", *_TRANSFERS))
        with replacing(model, log=self.logged.log, configure_optimizers=lambda: ([optimizer], schedulers), **hooks):
            module = self._data.datamodule
            done = module and _inherited(module, "LightningDataModule", "prepare_data", "setup", *_TRANSFERS)
            with replacing(module, **done) if module else contextlib.nullcontext():
                yield model

    def trace(self, step: str, batch: Any, batch_idx: Any) -> dict[str, Any]:
        """The outputs of the device. `self.tape` then holds what the host is to do with them."""
        tape, function, training = Tape(f"{self.source}.{step}"), getattr(type(self.model), step), step == STEPS[0]
        batch, extras = self._extras.detach(batch) if training else (batch, {})
        if training:
            weight = extras["shares"].sum() if "shares" in extras else row_count(batch)
            tape.deferring(functools.partial(setattr, self.logged, "batch_size"), "")(weight)
        keywords = self._extras.arguments(function, extras)
        arguments: Any = (self.model, self.prepared(batch), batch_idx)
        arguments = arguments[: 2 if len(inspect.signature(function).parameters) - len(keywords) == 2 else 3]
        counting = self._extras.counts.watching(batch, None) if training else contextlib.nullcontext()
        with self._recording(tape), self.casting_weights(), ClassWeights(), counting:  # noqa: SIM117
            with deferring_host_calls(self.model, tape):
                result = function(*arguments, **keywords)
        loss = tape.traced(result.get("loss") if isinstance(result, Mapping) else result) if training else None
        if training and not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise InputError(f'{tape.source} must return its loss as one number, or a dict with it under "loss".')
        tape.deferring(self._note_returned, "")(result)
        self.tape, outputs = tape, tape.outputs()
        # An executor needs an output.
        named = {str(number): each for number, each in enumerate(outputs or [batch_idx.clone()])}
        if loss is not None:
            others = {name: each.flatten()[0] for name, each in named.items() if each.is_floating_point()}
            loss = self._extras.scaled(loss.float().reshape(()), extras)
            named["loss"] = training_on_loss({"loss": loss, **others})["loss"]
        return named

    @contextlib.contextmanager
    def _recording(self, tape: Tape) -> Iterator[None]:
        model: Any = self.model

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            reduction(name, kwargs.get("reduce_fx", "mean"))
            if isinstance(value, (Mapping, list, tuple, str)) or (isinstance(value, Tensor) and value.numel() != 1):
                raise InputError(f"{tape.source} logs {name}, which must be one number or a torchmetrics object.")
            tape.deferring(self.logged.log, "")(name, value, *args, **kwargs)

        def log_dict(dictionary: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(dictionary, (Deferred, nn.Module)):
                tape.deferring(functools.partial(type(model).log_dict, model), "")(dictionary, *args, **kwargs)
            else:
                type(model).log_dict(model, dictionary, *args, **kwargs)

        # One step may call another, and must then get the user's own and not ours.
        own_steps = {name: getattr(type(model), name).__get__(model) for name in STEPS}
        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing(model, log=log, log_dict=log_dict, **own_steps))
            if model.logger:
                stack.enter_context(replacing(model.logger, log_metrics=tape.deferring(model.logger.log_metrics, "")))
            stack.enter_context(self.traced.watching(tape))
            yield

    def _note_returned(self, result: Any) -> Any:
        for name, value in result.items() if isinstance(result, Mapping) else [("loss", result)]:
            if isinstance(value, Tensor) and not value.dim():
                self.logged.add_returned(str(name), value)
        return result


def joined(batches: Sequence[Any]) -> Any:
    """Along the first dimension."""
    columns = zip(*(tree_flatten(each)[0] for each in batches))
    return tree_map(lambda _: torch.cat(next(columns)), batches[0])


def _inherited(owner: Any, base: str, *hooks: str) -> dict[str, Any]:
    """Lightning's own versions, which do nothing, of hooks that the run calls for itself."""
    kind = getattr(package_of(type(owner), base), base)
    return {hook: getattr(kind, hook).__get__(owner) for hook in hooks if hasattr(kind, hook)}
