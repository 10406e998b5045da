import functools
import multiprocessing
import os

import pytest
import torch
from helpers import options
from torch.utils import data

from ipu_core.portable import poptorch, strict

Mode = poptorch.DataLoaderMode


def rows(loader):
    return [batch.tolist() for batch in loader]


def test_a_batch_is_a_whole_call_and_the_rest_is_dropped():
    loader = poptorch.DataLoader(options(iterations=50, accumulation=8), range(60000), batch_size=64)
    assert (loader.combinedBatchSize, loader.batch_size, len(loader)) == (25600, 25600, 2)
    assert rows(poptorch.DataLoader(options(replicas=2), range(5), drop_last=False)) == [[0, 1], [2, 3], [4]]
    assert list(poptorch.DataLoader(options(replicas=2), range(3), batch_size=None, drop_last=False)) == [0, 1, 2]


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


class Ragged:
    """Micro batches of at most `batch_size` samples, whose number is not known."""

    batch_size = 2

    def __iter__(self):
        return iter([[1, 2], [3], [4], [5, 6], [7]])


def padded(samples):
    return (torch.tensor([*samples, 0][:2]),)


@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("drop_last", [True, False])
def test_each_micro_batch_of_a_batch_sampler_is_collated_alone(mode, drop_last, caplog):
    loader = poptorch.DataLoader(
        options(2), range(9), batch_sampler=Ragged(), collate_fn=padded, drop_last=drop_last, mode=mode
    )
    batches = list(loader)
    assert [each.tolist() for (each,) in batches] == [[1, 2, 3, 0], [4, 0, 5, 6], [7, 0]][: 2 if drop_last else 3]
    assert loader.combinedBatchSize == 4
    assert type(batches[0]) is (tuple if mode is Mode.Sync else list)
    assert ("batch_sampler is unknown" in caplog.text) == (not drop_last)


def test_async_regroups_the_short_batches_that_it_keeps(caplog):
    def sizes(mode):
        return [len(each) for each in poptorch.DataLoader(options(), PerWorker(), 4, None, 2, False, mode=mode)]

    assert (sizes(Mode.Sync), sizes(Mode.Async)) == ([4, 4, 3, 3], [4, 4, 4, 2])
    assert "no worker_init_fn" in caplog.text


def test_an_accessor_regroups_and_is_its_own_iterator():
    accessor = poptorch.AsynchronousDataAccessor(poptorch.DataLoader(options(), range(10), 2), rebatched_size=4)
    assert (len(accessor), next(accessor).tolist(), next(accessor).tolist()) == (2, [0, 1, 2, 3], [4, 5, 6, 7])
    assert rows(accessor) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    accessor.terminate()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: poptorch.DataLoader(options(), range(4), None), "drop_last=False"),
        (lambda: poptorch.DataLoader(options(), range(4), 8, mode=Mode.Async), "empty"),
        (lambda: poptorch.DataLoader(options(), range(4), mode=Mode.AsyncRebatched), "greater than 1"),
        (lambda: poptorch.DataLoader(options(), range(4), 2, mode=2, rebatched_worker_size=3), "at most"),
        (lambda: poptorch.AsynchronousDataAccessor(poptorch.DataLoader(options(), range(4), mode=1)), "already uses"),
        (
            lambda: poptorch.AsynchronousDataAccessor(poptorch.DataLoader(options(), [0], 2, drop_last=False)),
            "rebatched",
        ),
    ],
)
def test_what_only_the_sdks_loader_refuses(make, message, monkeypatch, caplog):
    with pytest.raises((AssertionError, ValueError, poptorch.Error), match=message):
        make()
    monkeypatch.delenv("IPU_CORE_STRICT")
    strict.request(False)
    made = make()
    assert message in caplog.text
    made.terminate()


def test_a_dataset_that_cannot_be_read_fails_as_the_loader_is_made():
    with pytest.raises(poptorch.Error, match=r"failed to start(.|\n)*KeyError"):
        poptorch.DataLoader(options(), {"no index": 0}, mode=Mode.Async)


def test_passes_that_are_cut_short_have_new_orders_on_which_processes_agree():
    def first_batches(process, **kwargs):
        loader = share(process, seed=1, shuffle=True, **kwargs)
        seen = [next(iter(loader)).tolist() for _ in range(3)]
        loader.terminate()
        return seen

    seen = first_batches(1, mode=Mode.Async)
    assert seen == first_batches(1)
    assert len({tuple(each) for each in seen}) == 3


def test_a_partitioned_loaders_dataset_is_its_share():
    assert [list(share(1).dataset), len(share(1))] == [list(range(32, 64)), 4]


def test_making_an_asynchronous_loader_leaves_torchs_generator_alone():
    seeded, before = options().randomSeed(1), torch.get_rng_state()
    loader = poptorch.DataLoader(seeded, range(4), mode=Mode.Async)
    assert torch.equal(torch.get_rng_state(), before)
    loader.terminate()


@pytest.mark.lax
@pytest.mark.parametrize("workers", [0, 1])
def test_micro_batches_that_cannot_be_joined_are_collated_together_with_a_warning(workers, caplog, monkeypatch):
    texts, sampler = [torch.ones(length) for length in range(1, 7)], [[0, 1], [2, 3], [4, 5]]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    loader = poptorch.DataLoader(options(2), texts, batch_sampler=sampler, collate_fn=pad, num_workers=workers)
    for _ in range(2):
        assert [each.tolist() for each in loader] == [pad(texts[:4]).tolist()]
    assert "rows of one shape" in caplog.text
    monkeypatch.setenv("IPU_CORE_STRICT", "1")
    with pytest.raises(poptorch.Error, match="rows of one shape"):
        list(loader)


def counted(rows):
    return {"rows": torch.tensor(rows), "count": len(rows)}


class SixNumbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.lax
def test_a_value_without_rows_is_that_of_the_whole_batch():
    sampled = poptorch.DataLoader(options(2), range(4), batch_sampler=[[0, 1], [2, 3]], collate_fn=counted)
    assert [(each["rows"].tolist(), each["count"]) for each in sampled] == [([0, 1, 2, 3], 4)]
    streamed = poptorch.DataLoader(options(2), SixNumbers(), 2, drop_last=False, collate_fn=counted, mode=Mode.Async)
    assert [(each["rows"].tolist(), each["count"]) for each in streamed] == [([0, 1, 2, 3], 4), ([4, 5], 2)]
    streamed.terminate()
