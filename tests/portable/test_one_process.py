"""`popdist` and `horovod.torch` in one process. tests/processes has several."""

import pytest
import torch

from ipu_core.portable import popdist
from ipu_core.portable.horovod import torch as hvd
from ipu_core.portable.popdist.poptorch import Options


def layout():
    made = Options()
    counts = popdist.getNumInstances(), popdist.getInstanceIndex(), popdist.getNumTotalReplicas()
    assert (made.Distributed.numProcesses, made.Distributed.processId, made.replication_factor) == counts
    return popdist.isPopdistEnvSet(), *counts, popdist.getNumLocalReplicas()


def test_popdist_without_a_launcher_and_with_one_instance(monkeypatch):
    popdist.init()
    assert layout() == (False, 1, 0, 1, 1)
    for name, value in dict(TOTAL_REPLICAS=4, LOCAL_REPLICAS=4, IPUS_PER_REPLICA=2).items():
        monkeypatch.setenv(f"POPDIST_NUM_{name}", str(value))
    assert layout() == (True, 1, 0, 4, 4)
    assert Options(ipus_per_replica=2).deviceIterations(3).clone().replication_factor == 4
    with pytest.raises(RuntimeError, match="gave each replica 2"):
        Options(ipus_per_replica=4)


@pytest.mark.parametrize(
    "change",
    [
        lambda options: options.replicationFactor(2),
        lambda options: options.useIpuId(0),
        lambda options: options.Distributed.configureProcessId(0, 2),
        lambda options: options.Distributed.setEnvVarNames("A", "B"),
        lambda options: options.Distributed.disable(),
    ],
)
def test_the_launchers_options_cannot_be_set(change):
    with pytest.raises(RuntimeError, match="launcher decides"):
        change(Options())


def test_horovods_collectives_give_back_their_input():
    hvd.shutdown()
    with pytest.raises(ValueError, match=r"hvd\.init"):
        hvd.size()
    hvd.init()
    x = torch.tensor([1.0, 2.0])
    assert (hvd.size(), hvd.rank(), hvd.local_size(), hvd.local_rank()) == (1, 0, 1, 0)
    for result in (
        hvd.allreduce(x, average=False),
        hvd.allreduce(x, op=hvd.Average),
        hvd.allgather(x),
        hvd.broadcast(x, 0),
    ):
        assert result is not x and torch.equal(result, x)
    assert hvd.allreduce_(x, postscale_factor=2.0) is x and x.tolist() == [2, 4]
    optimizer = torch.optim.SGD([x], lr=1)
    assert hvd.DistributedOptimizer(optimizer) is hvd.broadcast_object(optimizer) is optimizer
    assert hvd.allgather_object("mine") == ["mine"]
    with pytest.raises(ValueError, match="root_rank"):
        hvd.broadcast_parameters({}, root_rank=1)
