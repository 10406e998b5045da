"""A portable Horovod, for one process."""
