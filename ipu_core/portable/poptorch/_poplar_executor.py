"""Where the SDK defines its executor. Libraries name it by this path."""

from ..absent import absent_from
from ._executor import PoplarExecutor
from ._hooks import registerPostCompileHook, registerPreCompileHook

__all__ = ["PoplarExecutor", "registerPostCompileHook", "registerPreCompileHook"]
__getattr__ = absent_from("poptorch._poplar_executor")
