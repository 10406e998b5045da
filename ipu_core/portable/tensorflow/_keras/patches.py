"""Where we step into Keras."""

from __future__ import annotations

import functools
import sys
import warnings
from typing import Any, Callable

import tensorflow as tf

from . import stages
from .methods import ModelMethods
from .programs import PREDICT, TEST, TRAIN
from .state import current_strategy, state_of, strategy_of


@functools.lru_cache(maxsize=None)
def extend_keras_2() -> None:
    from tf_keras.src import optimizers
    from tf_keras.src.engine import base_layer, data_adapter, node, training

    from .feeding import DataHandler, StepFunction

    def make_function(mode: str, stock: Any, model: Any, force: bool = False) -> Any:
        is_ours = isinstance(getattr(model, f"{mode}_function"), StepFunction)
        if strategy_of(model) is None:
            return stock(model, force or is_ours)
        if force or not is_ours:
            setattr(model, f"{mode}_function", StepFunction(model, mode))
        return getattr(model, f"{mode}_function")

    def get_data_handler(stock: Any, *args: Any, **kwargs: Any) -> Any:
        return (stock if strategy_of(kwargs["model"]) is None else DataHandler)(*args, **kwargs)

    def get_optimizer(stock: Any, model: Any, optimizer: Any) -> Any:
        if isinstance(optimizer, str) and strategy_of(model) is not None:
            optimizer = optimizers.get(optimizer, use_legacy_optimizer=True)  # Keras 2.6's.
        return stock(model, optimizer)

    for name, method in vars(ModelMethods).items():
        if not name.startswith("_"):
            setattr(training.Model, name, method)
    for mode in (TRAIN, TEST, PREDICT):
        _around(training.Model, f"make_{mode}_function", functools.partial(make_function, mode))
    _around(data_adapter, "get_data_handler", get_data_handler)
    _around(training.Model, "_get_optimizer", get_optimizer)
    _before(training.Model, "_init_batch_counters", _note_strategy)  # Every model's constructor gets here.
    _before(training.Model, "save", _warn_of_lost_options)
    _before(base_layer.Layer, "_init_set_name", stages.note_stage)
    _before(base_layer.Layer, "__call__", stages.note_call)
    _before(node.Node, "__init__", stages.note_stage)


@functools.lru_cache(maxsize=None)
def refuse_keras_3() -> None:
    model_class = sys.modules["keras"].Model

    def note_strategy(model: Any) -> None:
        if current_strategy.get() is not None:
            vars(model)["_is_for_an_ipu"] = True

    def refuse(model: Any) -> None:
        if current_strategy.get() is not None or "_is_for_an_ipu" in vars(model):
            raise RuntimeError(
                "fit, evaluate and predict on an IPU need Keras 2, as Graphcore's TensorFlow had, but this model is "
                f"Keras 3's. Run `pip install 'tf-keras=={tf.__version__.rpartition('.')[0]}.*'`, and start the "
                "program with `ipu-core run`."
            )

    _before(model_class, "__init__", note_strategy)
    _before(model_class, "compile", note_strategy)
    for mode in (TRAIN, TEST, PREDICT):
        _before(model_class, f"make_{mode}_function", refuse)


def _note_strategy(model: Any) -> None:
    if current_strategy.get() is not None:
        state_of(model).strategy = current_strategy.get()


def _warn_of_lost_options(model: Any) -> None:
    state = state_of(model)
    if (
        state.accumulation.count
        or state.pipelining.count
        or any(each.pipeline_stage for each in stages.assignment_of(model))
    ):
        warnings.warn(
            "A saved model has no pipeline stages or accumulation. Set them again after loading.", stacklevel=4
        )


def _around(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, patched)


def _before(owner: Any, name: str, notice: Callable[[Any], None]) -> None:
    def replacement(stock: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        notice(instance)
        return stock(instance, *args, **kwargs)

    _around(owner, name, replacement)
