"""The typed schema, the checks across groups and the batch arithmetic. Imports no ML framework."""

from .checks import load_config
from .errors import InputError
from .schema import Config

__all__ = ["Config", "InputError", "load_config"]
