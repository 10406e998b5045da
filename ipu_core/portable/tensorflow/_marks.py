"""What the API leaves in a traced graph for the compiler to find."""

from __future__ import annotations

import contextlib
import contextvars
from typing import Any, Iterator, NamedTuple

import tensorflow as tf

SUM, GATHER, INDEX = "sum", "gather", "index"
_MARK = "_ipu_across_replicas"


class Scope(NamedTuple):
    """None leaves the matter to the scope outside, and in the end to the configuration."""

    device: int | None = None
    shard: int | None = None
    stochastic: bool | None = None
    half_partials: bool | None = None
    host: bool | None = None

    def within(self, op: tf.Operation) -> Scope:
        attrs = op.node_def.attr
        marked = {name: attrs[f"_ipu_{name}"].i for name in self._fields if f"_ipu_{name}" in attrs}
        return self._replace(**marked) if marked else self


_NO_SCOPE = Scope()
_current = contextvars.ContextVar("scope", default=_NO_SCOPE)


def current_scope() -> Scope:
    return _current.get()


@contextlib.contextmanager
def scope(**values: Any) -> Iterator[None]:
    """Applies to the operations made inside it, and to whole programs compiled inside it."""
    token = _current.set(_current.get()._replace(**values))
    try:
        if tf.executing_eagerly():
            yield
        else:
            attrs = {f"_ipu_{name}": tf.compat.v1.AttrValue(i=int(value)) for name, value in values.items()}
            with tf.compat.v1.get_default_graph()._attr_scope(attrs):
                yield
    finally:
        _current.reset(token)


def across_replicas(kind: str, x: tf.Tensor) -> tf.Tensor:
    """The replicas' values of `x`, summed or joined along axis 0, or each one's index. For one replica, that is `x`."""
    if tf.executing_eagerly():
        return x
    (marked,) = tf.raw_ops.IdentityN(input=[x])
    marked.op._set_attr(_MARK, tf.compat.v1.AttrValue(s=kind.encode()))
    return marked


def mark_of(op: tf.Operation) -> str | None:
    return op.get_attr(_MARK).decode() if op.type == "IdentityN" and _MARK in op.node_def.attr else None
