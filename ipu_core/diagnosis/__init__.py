"""`ipu-core diagnose`: what a run's precision does to each layer, and the least change that mends it."""
