"""A run from top to bottom: the loop, its callbacks and resuming."""
