"""`poptorch.DataLoader`: batches of exactly the size that one call of a model takes."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import torch
from torch.utils import data

from .. import strict
from ._logging import logger
from ._prefetch import AsynchronousDataAccessor
from ._rebatching import Combined, Noted, Rebatched
from .enums import DataLoaderMode
from .options import Options
from .poptorch_core import Error


class DataLoader(data.DataLoader):
    """`batch_size` is the micro batch. Batches have that x accumulation x replicas x device iterations rows."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: dict[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(options, Options):
            raise AssertionError(f"The first argument must be a poptorch.Options, but got a {type(options).__name__}")
        mode = DataLoaderMode(mode)
        options._freeze()
        self._options = options
        count = options._input_micro_batches()
        partitioned = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        iterable = isinstance(dataset, data.IterableDataset)
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or partitioned:
                other = "auto_distributed_partitioning=True" if partitioned else "batch_size and shuffle"
                raise Error(f"The batch_sampler option is mutually exclusive with {other}.")
            batch_size = getattr(batch_sampler, "batch_size", None) or 1
        combined = self._combined_batch_size = None if batch_size is None else batch_size * count
        if batch_sampler is not None:
            kwargs["batch_sampler"] = batch_sampler
        else:
            if combined is None and (drop_last or partitioned):
                problem = "batch_size=None needs drop_last=False, and auto_distributed_partitioning=False in processes."
                strict.breach("no batch size", (AssertionError if partitioned else ValueError)(problem))
            if partitioned:
                if iterable or "sampler" in kwargs:
                    raise AssertionError("An IterableDataset or a sampler needs auto_distributed_partitioning=False")
                kwargs["sampler"] = _Partition(len(dataset), combined or 1, options, bool(shuffle), drop_last)
                shuffle = None
            kwargs.update(batch_size=combined, shuffle=shuffle, drop_last=drop_last and combined is not None)
        # One that is not the global one gives the same order in this process as in the background.
        if kwargs.get("generator") is None:
            seed = int(torch.randint(2**62, ())) if options.random_seed is None else options.random_seed
            kwargs["generator"] = torch.Generator().manual_seed(seed)
        kwargs["persistent_workers"] = num_workers > 0 if persistent_workers is None else persistent_workers
        kwargs["num_workers"] = num_workers
        super().__init__(_Share(dataset, kwargs["sampler"]) if partitioned else dataset, **kwargs)
        _warn_of_the_data(self, batch_sampler, count, drop_last)

        if batch_sampler is not None and count > 1:
            kwargs["batch_sampler"] = Noted(batch_sampler)
        source: Any = data.DataLoader(dataset, **kwargs)
        self._source = source if partitioned else None  # What is iterated, if it is not this loader itself.
        if batch_sampler is not None and count > 1:
            source = self._source = Combined(source, count, drop_last)
        self._accessor: AsynchronousDataAccessor | None = None
        if mode is DataLoaderMode.Sync:
            return
        async_options = async_options or {}
        if "rebatched_size" in async_options:
            raise AssertionError("A DataLoader sets rebatched_size itself. Leave it out of async_options.")
        # As in the SDK, Async regroups too if it keeps short batches, of which each worker may have one.
        keeps_tails = not drop_last and (iterable or batch_sampler is not None) and (combined or 1) > 1
        if combined and (mode is DataLoaderMode.AsyncRebatched or keeps_tails):
            whole = source if mode is DataLoaderMode.Async or batch_sampler is not None else None
            if batch_sampler is None:
                pieces = {**kwargs, "batch_size": _piece_size(rebatched_worker_size, combined), "drop_last": False}
                source = Rebatched(data.DataLoader(dataset, **pieces), combined, drop_last, whole)
            elif getattr(batch_sampler, "batch_size", None):
                source = Rebatched(source, combined, drop_last=False, whole=whole)
        self._accessor = AsynchronousDataAccessor(source, **async_options)

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined_batch_size

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop the background process of an asynchronous mode."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __len__(self) -> int:
        return super().__len__() if self._source is None else len(self._source)

    def __iter__(self) -> Any:
        if self._accessor is not None:
            return iter(self._accessor)
        return super().__iter__() if self._source is None else iter(self._source)


def _piece_size(wanted: int | None, combined: int) -> int:
    if combined == 1:
        strict.breach("rebatching", AssertionError("AsyncRebatched needs a combined batch size greater than 1."))
    if wanted and wanted > combined:
        problem = f"rebatched_worker_size ({wanted}) must be at most the combined batch size ({combined})."
        strict.breach("rebatching", AssertionError(problem))
    return min(wanted or combined, combined)


def _warn_of_the_data(loader: DataLoader, batch_sampler: Any, count: int, drop_last: bool) -> None:
    iterable = isinstance(loader.dataset, data.IterableDataset)
    if iterable and loader.num_workers > 1 and loader.worker_init_fn is None:
        logger.warning(
            f"An IterableDataset has num_workers={loader.num_workers} and no worker_init_fn. Unless it shares out its "
            "elements by get_worker_info(), each worker yields all of them."
        )
    if drop_last or not loader.combinedBatchSize:
        return
    if batch_sampler is None:
        what, length, step = "elements in the dataset", _length(loader.sampler), loader.combinedBatchSize
    else:
        what, length, step = "batches of the batch_sampler", _length(batch_sampler), count
    if length is None or length % step:
        reason = "is unknown" if length is None else f"({length}) is not divisible by the {step} of a step"
        logger.warning(
            f"The number of {what} {reason}. With drop_last=False the last batch may be short, and a compiled model "
            "refuses that."
        )


def _length(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError):
        return None


class _Share(data.Dataset):
    """A partitioned loader's `dataset`: this process's samples, before any shuffling."""

    def __init__(self, dataset: Any, partition: _Partition) -> None:
        self._dataset = dataset
        self._indices = range(partition._start, partition._start + len(partition))

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[self._indices[index]]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


class _Partition:
    """One process's share of the indices."""

    def __init__(self, total: int, combined: int, options: Options, shuffle: bool, drop_last: bool) -> None:
        process, processes = options.Distributed.processId, options.Distributed.numProcesses
        if shuffle and options.random_seed is None:
            raise AssertionError(
                "To shuffle, auto_distributed_partitioning needs Options.randomSeed(), so that all agree"
            )
        self._total = total
        self._generator = torch.Generator().manual_seed(options.random_seed) if shuffle else None
        self._epoch = 0
        if drop_last:
            self._length = combined * (total // (combined * processes))
            if self._length == 0:
                raise AssertionError(f"{total} samples do not fill a batch of {combined} in {processes} processes")
            self._start = process * self._length
            self._shift = total % self._length if shuffle else 0
        else:
            share, extra = divmod(total, processes)
            self._length = share + (process < extra)
            self._start = process * share + min(process, extra)
            self._shift = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        order = torch.randperm(self._total, generator=self._generator) if self._generator else torch.arange(self._total)
        start = self._start + (0 if self._epoch % 2 else self._shift)
        self._epoch += 1
        yield from order[start : start + self._length].tolist()
