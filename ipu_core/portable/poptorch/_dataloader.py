"""`poptorch.DataLoader`: batches of exactly the size that one call of a model takes."""

from __future__ import annotations

from typing import Any, Iterable, Iterator

import torch
from torch.utils import data

from ._logging import logger
from ._prefetch import AsynchronousDataAccessor
from ._rebatching import Rebatched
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
        self._combined: int | None = None
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or partitioned:
                raise Error("batch_sampler cannot be combined with batch_size, shuffle or automatic partitioning.")
            kwargs["batch_sampler"] = _CombinedBatches(batch_sampler, count, drop_last)
        else:
            self._combined = None if batch_size is None else batch_size * count
            if partitioned:
                if iterable or "sampler" in kwargs:
                    raise AssertionError("An iterable dataset or a sampler needs auto_distributed_partitioning=False")
                kwargs["sampler"] = _Partition(len(dataset), self._combined or 1, options, bool(shuffle), drop_last)
                shuffle = None
            kwargs.update(batch_size=self._combined, shuffle=shuffle, drop_last=drop_last and batch_size is not None)
        # One that is not the global one gives the same order in this process as in the background.
        if kwargs.get("generator") is None:
            seed = int(torch.randint(2**62, ())) if options.random_seed is None else options.random_seed
            kwargs["generator"] = torch.Generator().manual_seed(seed)
        kwargs["persistent_workers"] = num_workers > 0 if persistent_workers is None else persistent_workers
        super().__init__(dataset, num_workers=num_workers, **kwargs)
        if self._combined and not drop_last and (iterable or len(self.sampler) % self._combined):  # type: ignore[arg-type]
            logger.warning("With drop_last=False the last batch may be short, and a compiled model refuses that.")

        self._accessor: AsynchronousDataAccessor | None = None
        if mode is not DataLoaderMode.Sync:
            source: Iterable[Any] = data.DataLoader(dataset, num_workers=num_workers, **kwargs)
            if mode is DataLoaderMode.AsyncRebatched and self._combined:
                size = min(rebatched_worker_size or self._combined, self._combined)
                pieces = {**kwargs, "batch_size": size, "drop_last": False}
                source = Rebatched(
                    data.DataLoader(dataset, num_workers=num_workers, **pieces), self._combined, drop_last
                )
            self._accessor = AsynchronousDataAccessor(source, **(async_options or {}))

    @property
    def combinedBatchSize(self) -> int | None:
        return self._combined

    @property
    def options(self) -> Options:
        return self._options

    def terminate(self) -> None:
        """Stop the background process of an asynchronous mode."""
        if self._accessor is not None:
            self._accessor.terminate()

    def __iter__(self) -> Any:
        return super().__iter__() if self._accessor is None else iter(self._accessor)


class _CombinedBatches:
    def __init__(self, micro_batches: Iterable[list[int]], count: int, drop_last: bool) -> None:
        self._groups = data.BatchSampler(micro_batches, count, drop_last)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[list[int]]:
        groups: Iterable[Any] = self._groups
        return ([index for micro_batch in group for index in micro_batch] for group in groups)

    def __len__(self) -> int:
        return len(self._groups)


class _Partition:
    """One process's share of the indices."""

    def __init__(self, total: int, combined: int, options: Options, shuffle: bool, drop_last: bool) -> None:
        process, processes = options.Distributed.processId, options.Distributed.numProcesses
        if shuffle and options.random_seed is None:
            raise AssertionError("Shuffling over several processes needs Options.randomSeed(), so that all agree")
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
