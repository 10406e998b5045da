"""What is spelled differently in TensorFlow 2.6, which Graphcore's is. The emulation runs there if no IPU is found."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, def_function

Function = def_function.Function
anonymous_name = getattr(context, "anonymous_name", None) or context.shared_name


def default_replica_context() -> Any:
    owner = getattr(distribute_lib, "distribution_strategy_context", distribute_lib)
    return owner._get_default_replica_context()


def is_symbolic(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and not isinstance(value, tf.__internal__.EagerTensor)


def definition_of(function: Any) -> Any:
    return function.cached_definition if hasattr(function, "cached_definition") else function.definition


def add_function(graph: Any, function: Any) -> None:
    if hasattr(graph, "_add_function_recursive"):
        graph._add_function_recursive(function)
    else:
        function.add_to_graph(graph)
