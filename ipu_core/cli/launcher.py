"""Released configs name the sweep launcher by this path."""

from ipu_core.sweeps.launcher import SweepLauncher

__all__ = ["SweepLauncher"]
