import multiprocessing
import os

import pytest
import torch
from helpers import options
from torch.utils import data

from ipu_core.portable import poptorch

Mode = poptorch.DataLoaderMode


def rows(loader):
    return [batch.tolist() for batch in loader]


def test_a_batch_is_a_whole_call_and_the_rest_is_dropped():
    loader = poptorch.DataLoader(options(iterations=50, accumulation=8), range(60000), batch_size=64)
    assert (loader.combinedBatchSize, loader.batch_size, len(loader)) == (25600, 25600, 2)
    assert rows(poptorch.DataLoader(options(replicas=2), range(5), drop_last=False)) == [[0, 1], [2, 3], [4]]
    assert list(poptorch.DataLoader(options(replicas=2), range(3), batch_size=None)) == [0, 1, 2]


def test_a_batch_sampler_gives_micro_batches():
    loader = poptorch.DataLoader(options(iterations=2), range(9), batch_sampler=[[4, 3], [0, 8], [1, 2]])
    assert rows(loader) == [[4, 3, 0, 8]]
    with pytest.raises(poptorch.Error, match="batch_sampler"):
        poptorch.DataLoader(options(), range(9), batch_size=2, batch_sampler=[[0]])


def share(process, seed=None, **kwargs):
    shared = options() if seed is None else options().randomSeed(seed)
    shared.Distributed.configureProcessId(process, 3)
    return poptorch.DataLoader(shared, range(100), batch_size=8, **kwargs)


def test_processes_take_separate_shares():
    assert [torch.cat(list(share(p))).tolist() for p in range(3)] == [list(range(s, s + 32)) for s in (0, 32, 64)]
    assert [len(torch.cat(list(share(p, drop_last=False)))) for p in range(3)] == [34, 33, 33]
    loaders = [share(p, seed=1, shuffle=True) for p in range(3)]
    first, second = (torch.cat([batch for loader in loaders for batch in loader]).tolist() for _ in range(2))
    assert len(set(first)) == len(set(second)) == 96
    assert first != second
    with pytest.raises(AssertionError, match="randomSeed"):
        share(0, shuffle=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "kwargs",
    [
        dict(mode=Mode.Async),
        dict(mode=Mode.Async, async_options={"load_indefinitely": False, "early_preload": True}),
        dict(mode=Mode.AsyncRebatched, rebatched_worker_size=4),
    ],
)
def test_asynchronous_modes_give_the_same_batches(kwargs, workers):
    def epochs(**kwargs):
        loader = poptorch.DataLoader(options(2).randomSeed(3), range(20), 3, True, workers, **kwargs)
        seen = [rows(loader) for _ in range(3)]
        loader.terminate()
        return seen

    expected = epochs()
    assert epochs(**kwargs) == expected
    assert expected[0] != expected[1]


class Announcing(data.Dataset):
    def __init__(self):
        self.fourth = multiprocessing.Event()

    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index == 3:
            self.fourth.set()
        return index, os.getpid()


def test_batches_are_loaded_ahead_in_another_process():
    dataset = Announcing()
    loader = poptorch.DataLoader(options(), dataset, mode=Mode.Async)
    index, process = next(iter(loader))
    assert dataset.fourth.wait(timeout=60)
    assert (index, process != os.getpid()) == (0, True)
    assert next(iter(loader))[0] == 0  # An abandoned pass starts again.
    loader.terminate()
    assert process not in [child.pid for child in multiprocessing.active_children()]


class PerWorker(data.IterableDataset):
    def __iter__(self):
        return iter(range(7))


def test_rebatching_loses_one_tail_and_not_one_for_each_worker():
    def samples(mode):
        return sum(map(len, poptorch.DataLoader(options(), PerWorker(), 4, num_workers=2, mode=mode)))

    assert (samples(Mode.Async), samples(Mode.AsyncRebatched)) == (8, 12)


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: os._exit(9), "exit code 9")]
)
@pytest.mark.lax
def test_a_fault_in_the_background_reaches_the_caller(fault, message):
    with pytest.raises(poptorch.Error, match=message):
        list(poptorch.DataLoader(options(), range(4), mode=Mode.Async, collate_fn=fault))


@pytest.mark.lax
def test_rebatching_regroups_strings_too():
    rows = [{"number": index, "pair": (torch.tensor(index), f"row {index}")} for index in range(7)]
    plain, rebatched = (
        [repr(each) for each in poptorch.DataLoader(options(), rows, 3, drop_last=False, **settings)]
        for settings in ({}, dict(mode=Mode.AsyncRebatched, rebatched_worker_size=2))
    )
    assert rebatched == plain
