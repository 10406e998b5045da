"""The random generators that a user's data may draw from."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import random
from typing import Any, Iterable, Iterator, Sequence

import numpy as np
import torch

GLOBAL = (np.random, torch.default_generator, random)
_DEPTH, _MOST_CHILDREN, _MOST_OBJECTS = 10, 64, 4096


def seed_all(key: Sequence[int], others: Iterable[Any] = ()) -> None:
    """The three global generators, and any `others`."""
    np.random.seed(key)
    for_torch, for_python = np.random.randint(2**62, size=2, dtype=np.int64).tolist()
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    for each in others:
        seed = int(np.random.randint(2**31))
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = type(each.bit_generator)(seed).state
        else:
            (each.manual_seed if isinstance(each, torch.Generator) else each.seed)(seed)


def is_generator(value: Any) -> bool:
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    return issubclass(type(value), kinds) and not isinstance(value, random.SystemRandom)


def held_by(dataset: Any) -> list[Any]:
    """Those that can be found in its attributes and transforms, or in the modules that define them."""
    seen, level = {id(dataset): dataset}, [dataset]
    for _ in range(_DEPTH):
        found = {id(child): child for each in level for child in _children(each) if id(child) not in seen}
        seen.update(found)
        level = list(found.values())[:_MOST_OBJECTS]
    return list(filter(is_generator, seen.values()))


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, (dict, list, tuple)):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_CHILDREN)
    if inspect.isfunction(value):
        return filter(is_generator, value.__globals__.values())
    if inspect.ismodule(value) or inspect.isclass(value) or not hasattr(value, "__dict__"):
        return ()
    return [*vars(value).values(), *(getattr(type(value), name, None) for name in ("__getitem__", "__call__"))]


def states_of(generators: Iterable[Any]) -> list[tuple[Any, Any]]:
    def state(each: Any) -> Any:
        if isinstance(each, np.random.Generator):
            return each.bit_generator.state
        return each.getstate() if hasattr(each, "getstate") else each.get_state()

    return [(each, state(each)) for each in generators]


def restore(states: Iterable[tuple[Any, Any]]) -> None:
    for each, state in states:
        if isinstance(each, np.random.Generator):
            each.bit_generator.state = state
        else:
            (each.setstate if hasattr(each, "setstate") else each.set_state)(state)


@contextlib.contextmanager
def undisturbed(others: Iterable[Any] = ()) -> Iterator[None]:
    """What the block draws from the global generators, and from `others`, is put back."""
    states = states_of([*GLOBAL, *others])
    try:
        yield
    finally:
        restore(states)
