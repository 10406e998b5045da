"""`lightning_graphcore`, where the IPU classes moved in Lightning 2.1. Like it, this prefers `lightning.pytorch`."""

import importlib

from ._registration import register

IPUAccelerator, IPUPrecision, IPUStrategy = register(importlib.import_module("lightning.pytorch"))
