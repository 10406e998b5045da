"""What values a key accepts."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable, NamedTuple

_LARGEST_FLOAT32 = 3.4e38
REQUIRED = object()


class Rule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]
    when_absent: Any = REQUIRED

    def absent_means(self, value: Any) -> Rule:
        """For a key that released configs lack: the value that keeps their meaning."""
        return self._replace(when_absent=value)

    def __or__(self, other: Rule) -> Rule:
        return Rule(f"{self.description} or {other.description}", lambda v: self.accepts(v) or other.accepts(v))


def key(rule: Rule, hashed: bool = True) -> Any:
    """A field of the schema. Its default value is in conf/, not here."""
    return dataclasses.field(hash=hashed, metadata={"rule": rule})


def whole(least: int, most: float = math.inf) -> Rule:
    bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most:,}"
    return Rule(f"a whole number {bounds}", lambda value: type(value) is int and least <= value <= most)


def number(bounds: str = "", within: Callable[[float], bool] = math.isfinite) -> Rule:
    def accepts(value: Any) -> bool:
        return type(value) in (int, float) and abs(value) <= _LARGEST_FLOAT32 and within(value)

    return Rule(f"a float32 number {bounds}".strip(), accepts)


def one_of(*choices: str) -> Rule:
    names = choices[0] if len(choices) == 1 else f"one of {', '.join(choices)}"
    return Rule(names, lambda value: value in choices)


def list_of(item: Rule, length: int | None = None) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, list) and length in (None, len(value)) and all(map(item.accepts, value))

    return Rule(f"a list{f' of {length}' if length else ''} in which each is {item.description}", accepts)


def group_of(rules: dict[str, Rule]) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, dict) and all(name in rules and rules[name].accepts(value[name]) for name in value)

    described = "; ".join(f"{name} is {rule.description}" for name, rule in rules.items())
    return Rule(f"a group of keys in which {described}", accepts)


def map_of(item: Rule, keys: str = "names", is_key: Callable[[Any], bool] = lambda key: True) -> Rule:
    def accepts(value: Any) -> bool:
        return isinstance(value, dict) and all(map(is_key, value)) and all(map(item.accepts, value.values()))

    return Rule(f"a map from {keys} to {item.description}", accepts)


NULL = Rule("null", lambda value: value is None)
FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str) and value != "")
POSITIVE = number("above 0", lambda value: value > 0)
NOT_NEGATIVE = number("of 0 or more", lambda value: value >= 0)
BELOW_ONE = number("from 0 to below 1", lambda value: 0 <= value < 1)
SHARE = number("from 0 to 1", lambda value: 0 <= value <= 1)
