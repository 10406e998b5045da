"""The conventions by which the API calls a user's function, and reads what it returns."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

# Like TensorFlow's own code, ours is not for AutoGraph to rewrite. The user's layers that it calls still are.
autograph.CONVERSION_RULES = (autograph.DoNotConvert(__package__), *autograph.CONVERSION_RULES)


def as_list(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, (list, tuple)) else [values]


def call_with_infeed(function: Callable[..., Any], given: Sequence[Any], infeed_queue: Any, role: str) -> Any:
    """A tuple or list from the infeed is spread after `given`, and a dict is passed as keywords."""
    element = None if infeed_queue is None else infeed_queue._dequeue()
    fed, keywords = ([], element) if isinstance(element, dict) else (as_list(element), {})
    try:
        inspect.signature(function).bind(*given, *fed, **keywords)
    except TypeError as error:
        infeed = "" if infeed_queue is None else f" and {len(fed) + len(keywords)} from the infeed"
        raise TypeError(f"{role} cannot be called with {len(given)} inputs{infeed}: {error}.") from None
    return function(*given, *fed, **keywords)


def returned_tensors(returned: Any, role: str) -> list[tf.Tensor]:
    """The tensors, which must come before any operations. Those run without being returned."""
    items = as_list(returned)
    tensors = [each for each in items if not isinstance(each, tf.Operation)]
    if any(isinstance(each, tf.Operation) for each in items[: len(tensors)]):
        raise ValueError(f"{role} must return its tensors first, and then its operations.")
    return [tf.convert_to_tensor(each) for each in tensors]
