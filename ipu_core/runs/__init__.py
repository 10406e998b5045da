"""The run folder, and what a run shows while it goes."""
