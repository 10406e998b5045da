"""Hydra-configured training experiments for Graphcore IPUs, which also run on a CPU or GPU."""

__version__ = "0.1.0"
