"""The commands: arguments, messages and exit codes."""

from .main import main

__all__ = ["main"]
