"""A portable Horovod, over torch.distributed."""
