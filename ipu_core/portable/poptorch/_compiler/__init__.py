"""From a module to a graph of ATen operations for one micro batch: trace, check, transform."""
