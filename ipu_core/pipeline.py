"""Facts about pipelines that the config, the planner and the emulation all need."""


def least_accumulation(stages: int) -> int:
    """The micro batches that fill a training pipeline: a forward and a backward pass a stage, with the last joined."""
    return 2 * stages - 1


def can_group(stages: int, accumulation: int) -> bool:
    """Whether TensorFlow's grouped schedule takes this accumulation. Otherwise we use its interleaved one."""
    return accumulation % (2 * stages) == 0
