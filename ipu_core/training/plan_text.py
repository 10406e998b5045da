"""The plan that a run prints before it starts."""

from __future__ import annotations

from typing import Any, Sequence

from ipu_core import processes
from ipu_core.config import Config, InputError
from ipu_core.config.schema import CLASSIFICATION, OWN_OPTIMIZER, TRANSFORMERS, Component, Ipu, Precision
from ipu_core.config.score_names import mode_of, score_name
from ipu_core.config.steps import ENDLESS, Steps
from ipu_core.formats import OPERANDS, beyond_poptorch
from ipu_core.interfaces import Data, Trainer
from ipu_core.planner import Layout

_MARGIN = 14

_FEW_STEPS = 10


def describe_plan(
    config: Config, device: str, data: Data, steps: Steps, trainer: Trainer, pretrained: Sequence[str] = ()
) -> str:
    ipu = config.ipu
    pretrained = [*pretrained, *filter(None, [trainer.notes.get("Pretrained")])]
    model_name = type(trainer.model).__name__ if config.model.target in TRANSFORMERS else _name(config.model)
    rows = {
        "Device": device + (", in strict mode" if config.ipu.strict else ""),
        "Trainer": f"{_name(config.trainer)}, {_optimizer(config)}",
        "Precision": _precision(config.precision),
        "Model": f"{model_name}, {_parameters(trainer.model)}",
        "Modes": trainer.notes.get("Modes", ""),
        "Weights from" if config.weights_from else "Pretrained": "\n".join(pretrained),
        "Task": trainer.notes.get("Own steps") or _task(config, trainer.notes.get("Task", "")),
        "Layers": _layers(trainer.layout),
        "IPUs": _ipus(ipu),
        "Processes": _processes(ipu, trainer.layout),
        "Memory": _memory(trainer.layout),
        "Not on an IPU": "\n".join(trainer.layout.breaches),
        "On IPUs only": _tuning(ipu),
        "Global batch": _global_batch(ipu),
        "Data": "\n".join(
            [
                f"{data.source}: {'a stream of' if steps.is_stream else f'{len(data.train):,}'} training and "
                f"{len(data.val):,} validation samples"
                + ("" if data.test is None else f", and {len(data.test):,} for the test at the end"),
                *data.plan_notes(),
            ]
        ),
        "Steps": _steps(config, steps),
        "Left out": _left_out(steps, len(data.train), ipu, data.is_in_order),
        **_controls(config, steps),
        "Callbacks": ", ".join(each.target for each in config.callbacks),
        "Checkpoints": _checkpoints(config, steps),
    }
    if steps.per_call > 1:
        rows["Calls"] = f"{steps.per_call} steps each; the learning rate changes only between calls"
    if steps.warmup:
        first = "step" if steps.per_call == 1 else f"call's {steps.per_call} steps"
        rows["Warm-up"] = f"{steps.warmup:,} steps, from a rate of 0 for the first {first}"
    return _table(rows)


def describe_batches(config: Config, samples: int | None) -> tuple[str, dict[str, int | None]]:
    """The rows that follow from the config and the training set's size alone, as text and as JSON values."""
    ipu = config.ipu
    rows = {"IPUs": _ipus(ipu), "Global batch": _global_batch(ipu)}
    counted = None if samples == ENDLESS else samples
    values = {"total_ipus": ipu.ipus, "global_batch": ipu.global_batch, "train_samples": counted}
    values.update(dict.fromkeys(("steps", "steps_per_epoch", "left_out")))
    if samples is None:
        cause = "the folder is not read. data.train_samples=N" if "train_samples" in config.data.arguments else None
        return _table({**rows, "Steps": f"unknown, as {cause or 'there is no text. data.root'} gives them"}), values
    try:
        steps = Steps(config, samples)
    except InputError as error:  # The memory is still worth knowing.
        return _table({**rows, "Steps": f"training would be refused. {error}"}), values
    rows.update({"Steps": _steps(config, steps), "Left out": _left_out(steps, samples, ipu)})
    rows.update(_controls(config, steps))
    values.update(
        steps=steps.total, steps_per_epoch=None if steps.is_stream else steps.per_epoch, left_out=steps.left_out
    )
    return _table(rows), values


def _table(rows: dict[str, str]) -> str:
    return "\n".join(
        name.ljust(_MARGIN) + text.replace("\n", "\n" + " " * _MARGIN) for name, text in rows.items() if text
    )


def _name(component: Component) -> str:
    return component.target.rpartition(".")[2]


def _optimizer(config: Config) -> str:
    if config.optimizer.target == OWN_OPTIMIZER:
        schedule = "its own" if config.schedule.decay == "own" else f"a {config.schedule.decay}"
        return f"the module's own optimiser, on {schedule} schedule"
    return _name(config.optimizer)


def _parameters(model: Any) -> str:
    count = sum(each.numel() for each in model.parameters())
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return f"{count:,} parameters" + (f", of which {trained:,} are trained" if trained < count else "")


def _task(config: Config, note: str) -> str:
    """Nothing for plain classification."""
    task, notes = config.task, "; ".join(filter(None, [_mixup(config), note]))
    if task.target == CLASSIFICATION:
        return f"classification, {notes}" if notes else ""
    return ", ".join(filter(None, [_name(task) if task.is_ours else task.target, notes]))


def _mixup(config: Config) -> str:
    idle = ", which changes nothing, as it blends within a micro batch of 1" if config.ipu.micro_batch == 1 else ""
    return f"with mixup of alpha {config.mixup_alpha}{idle}" if config.mixup_alpha else ""


def _tuning(ipu: Ipu) -> str:
    unused = " (unused without a pipeline)" if ipu.stages == 1 else ""
    settings = {
        f"recomputation by {ipu.recomputation}{unused}": ipu.recomputation != "stages",
        "optimiser state off chip": ipu.optimizer_state == "off_chip",
        "optimiser state sharded": ipu.optimizer_sharding,
        f"memory proportion {ipu.memory_proportion}": ipu.memory_proportion is not None,
        f"executables cached in {ipu.executable_cache}": ipu.executable_cache is not None,
    }
    return ", ".join(text for text, chosen in settings.items() if chosen)


def _precision(precision: Precision) -> str:
    parts, products, is_emulated = ["float32"], precision.products, beyond_poptorch(precision)
    if precision.compute != "float32" or precision.layers or is_emulated:
        rounding = "stochastic rounding" if precision.stochastic_rounding else "round to nearest"
        parts = [f"{precision.compute} with {precision.weights} weights", rounding, f"{precision.partials} partials"]
        formats = {role: getattr(precision, role) for role in ("accumulators", "momentum")}
        parts += [f"{name} {role}" for role, name in formats.items() if name != "float32"]
    parts += [f"loss scale {precision.loss_scale}"] if precision.loss_scale != 1 else []
    parts += ["floating-point exceptions"] if precision.exceptions else []
    operands = [f"{getattr(products, role)} {role}" for role in OPERANDS if getattr(products, role)]
    if products.scaling != "none":
        source = f"the last {products.history:,} steps" if products.history else "its own values"
        operands.append(f"{products.scaling.replace('_', '-')} scales for each tensor from {source}")
    operands += ["only the gradients rounded stochastically"] if operands and products.stochastic != "all" else []
    layers = [f"{pattern} in {name}" for pattern, name in (precision.layers or {}).items()]
    lines = {"": parts, "Matmuls and convolutions take ": operands, "By layer: ": layers}
    text = "\n".join(start + ", ".join(items) for start, items in lines.items() if items)
    return f"{text}\nEmulation only" if is_emulated else text


def _layers(layout: Layout) -> str:
    layers_per_ipu, head = layout.layers_per_ipu, "back on IPU 0" if layout.head_returns else "last"
    if len(layers_per_ipu) == 1:
        return "all on IPU 0"
    return f"{layers_per_ipu} on IPUs 0 to {len(layers_per_ipu) - 1}, with the stem first and the head {head}"


def _memory(layout: Layout) -> str:
    estimate = layout.estimate
    lines = [estimate.describe() if estimate else "unknown", layout.note]
    if estimate and len(estimate.ipus) > 1:
        lines.append(f"Estimated utilisation {estimate.utilisation:.0%}, held back by IPU {estimate.bottleneck.ipu}")
    return "\n".join(filter(None, lines))


def _ipus(ipu: Ipu) -> str:
    reserved = 1 << (ipu.ipus - 1).bit_length()
    idle = f"; {reserved} are reserved, since IPUs come in powers of two" if reserved > ipu.ipus else ""
    return f"{ipu.ipus} = stages {ipu.stages} x replicas {ipu.replicas}{idle}"


def _global_batch(ipu: Ipu) -> str:
    return (
        f"{ipu.global_batch:,} = micro batch {ipu.micro_batch} x accumulation {ipu.gradient_accumulation} "
        f"x replicas {ipu.replicas}{', whose gradients are summed' if ipu.reduction == 'sum' else ''}"
    )


def _processes(ipu: Ipu, layout: Layout) -> str:
    group = processes.current()
    if group.size == 1:
        return ""
    count = ipu.stage_processes
    share = f"{ipu.replicas * count // group.size} of the replicas"
    if count > 1:
        head = ", and the head in the last, with a copy of the weight it shares" * layout.head_returns
        share = f"{ipu.stages // count} of the stages of {share}{head}"
    return (
        f"{group.size} from {group.launch.launcher}, each with {share}; "
        f"hosts: {len(set(group.hosts))}; collectives from {group.library}"
    )


def _steps(config: Config, steps: Steps) -> str:
    if steps.is_stream:
        spans = f"{'schedule.total_steps' if config.schedule.total_steps else 'max_steps'}={steps.in_schedule}"
        return f"{steps.total:,} ({steps.limited_by}={steps.limit}); a stream has no epochs; the schedule spans {spans}"
    whole = f"{steps.per_epoch:,} per epoch x epochs {config.epochs}"
    if steps.limited_by == "epochs":
        unfinished = steps.in_schedule > steps.total
        few = "\nSo few steps seldom learn much. Raise epochs, or lower ipu.micro_batch" * (steps.total < _FEW_STEPS)
        return f"{steps.total:,} = {whole}" + (f", of a schedule of {steps.in_schedule:,}" if unfinished else "") + few
    rounded = ", rounded up to a whole call" if steps.total > steps.limit else ""
    return f"{steps.total:,} ({steps.limited_by}={steps.limit}{rounded}) of {steps.in_all_epochs:,} = {whole}"


def _checkpoints(config: Config, steps: Steps) -> str:
    usual = "after each evaluation" if config.evaluation.every_steps else _at_each_end(steps)
    periodic = _every(config.checkpoint.every_steps, steps)
    return f"{usual}{periodic}; the last {config.checkpoint.keep} and the best are kept"


def _at_each_end(steps: Steps) -> str:
    return "at the end" if steps.is_stream else "after each epoch"


def _every(every: int | None, steps: Steps) -> str:
    rounded = ", at the end of that call" if every and every % steps.per_call else ""
    return f" and every {every:,} steps{rounded}" if every and every < steps.total else ""


def _controls(config: Config, steps: Steps) -> dict[str, str]:
    rows, monitor, stopping, decay = {}, config.monitor, config.early_stopping, config.ema.decay
    if config.evaluation.every_steps:
        rows["Evaluation"] = f"{_at_each_end(steps)}{_every(config.evaluation.every_steps, steps)}"
    if monitor:
        extreme = "highest" if (config.monitor_mode or mode_of(monitor)) == "max" else "lowest"
        rows["Monitor"] = f"the {extreme} {score_name(monitor)} is best"
    if stopping.patience:
        score = score_name(monitor) if monitor else "the task's main score"
        margin = f" by more than {stopping.min_delta:g}" if stopping.min_delta else ""
        rows["Early stop"] = f"once {score} has not improved{margin} for {stopping.patience:,} evaluation"
        rows["Early stop"] += "s" * (stopping.patience > 1)
    if decay:
        rows["EMA"] = f"an average of the weights is evaluated and saved, with a decay of {decay} for each call"
        first = decay ** (steps.calls - 1)
        rows["EMA"] += f"\nThe first call's weights still make up {first:.0%} of it at the end" if first > 0.01 else ""
    return rows


def _left_out(steps: Steps, samples: int, ipu: Ipu, is_in_order: bool = False) -> str:
    if not steps.left_out:
        return "no samples"
    return (
        f"{steps.left_out:,} of {samples:,} training samples each epoch, "
        f"{'always the last' if is_in_order else 'chosen anew'}, as a call takes {ipu.combined_batch:,}"
    )
