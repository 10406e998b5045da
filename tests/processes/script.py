"""A program for Graphcore's SDK and Horovod. Its arguments are a folder for its results, and perhaps `fail`."""

import sys
import time

import horovod.torch as hvd
import popdist
import popdist.poptorch
import poptorch
import torch
from safetensors.torch import save_file
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, x):
        return poptorch.identity_loss(super().forward(x).float().square(), "mean")


def train(dtype):
    """Each process starts from a seed of its own, and takes its replicas' share of each batch."""
    batches = torch.randn(3, 2 * 2, size, 4 // size * 2, 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    options = popdist.poptorch.Options().deviceIterations(2).randomSeed(1)
    options.Training.gradientAccumulation(2).setAutomaticLossScaling(dtype == torch.half)
    options.Precision.enableStochasticRounding(True)
    torch.manual_seed(rank)
    model = Net().to(dtype)
    if dtype == torch.half:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, loss_scaling=2048.0)
    executor = poptorch.trainingModel(model, options, optimizer)
    losses = torch.stack([executor(batch[:, rank].flatten(0, 1)).mean() for batch in batches])
    results = {"losses": hvd.allreduce(losses), **model.state_dict()}
    return {f"{dtype} {name}": value for name, value in results.items()}


def train_without_poptorch():
    torch.manual_seed(rank)
    model = nn.Linear(5, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 + rank, momentum=0.5)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for batch in torch.randn(3, size, 4 // size, 5, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        model(batch[rank]).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def check_collectives():
    own, ranks = torch.tensor([rank + 1.0]), range(size)
    assert hvd.allreduce(own, op=hvd.Sum).item() == sum(ranks) + size
    assert (hvd.allreduce(own, op=hvd.Min).item(), hvd.allreduce(own, op=hvd.Max).item()) == (1, size)
    assert hvd.allgather(torch.full((rank + 1,), rank)).tolist() == [each for each in ranks for _ in range(each + 1)]
    assert hvd.broadcast(own, size - 1).item() == size and own.item() == rank + 1
    assert hvd.allgather_object({rank}) == [{each} for each in ranks]
    assert hvd.broadcast_object([rank], size - 1) == [size - 1]
    assert (hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()) == (rank, size, 0, 1)


hvd.init()
popdist.init()
rank, size = hvd.rank(), hvd.size()
assert popdist.isPopdistEnvSet() and (popdist.getInstanceIndex(), popdist.getNumInstances()) == (rank, size)
if "fail" in sys.argv:
    if rank == 0:
        time.sleep(9)  # Longer than the test lets a process be silent.
    hvd.barrier()
    if rank == size - 1:
        raise KeyError("the last one's own")
check_collectives()
save_file({**train(torch.float), **train(torch.half), **train_without_poptorch()}, f"{sys.argv[1]}/{rank}.of.{size}")
