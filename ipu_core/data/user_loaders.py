"""Taking a user's DataLoaders apart. A run keeps their Datasets, samplers and `collate_fn`, and sets the batch size."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sized

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from ipu_core.config import InputError


class Parts(NamedTuple):
    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None  # None for torch's default.
    sampler: Any = None  # None for every sample once.
    shuffles: bool = False  # Whether training takes the run's seeded order.


def taken_apart(given: Mapping[str, Any], micro_batch: int) -> tuple[dict[str, Parts], list[str]]:
    """From a Dataset, a DataLoader or None for each split: the parts of those there are, and notes for the plan."""
    given = {name: _alone(each) for name, each in given.items()}
    problems = [f"The {name} data {problem}" for name, each in given.items() for problem in _problems(each)]
    if problems:
        raise InputError(*problems)
    parts = {name: _parts(each, name == "training") for name, each in given.items() if each is not None}
    loaders = {name: each for name, each in given.items() if isinstance(each, DataLoader)}
    return parts, list(_notes(loaders, parts, micro_batch))


def _are_loaders(given: Any) -> bool:
    if not isinstance(given, (list, tuple, dict)) or not given:
        return False
    first = next(iter(given.values() if isinstance(given, dict) else given))
    return isinstance(first, DataLoader) or _are_loaders(first)


def _alone(given: Any) -> Any:
    if isinstance(given, (list, tuple)) and not given:
        return None
    return given[0] if _are_loaders(given) and not isinstance(given, dict) and len(given) == 1 else given


def _problems(loader: Any) -> Iterator[str]:
    if _are_loaders(loader) or type(loader).__name__ == "CombinedLoader":
        yield f"is a {type(loader).__name__} of loaders, but a split takes one. ConcatDataset joins their Datasets."
    if not isinstance(loader, DataLoader):
        return
    # PopTorch's loader only makes larger batches, unless it holds one process's share.
    is_poptorchs = hasattr(loader, "combinedBatchSize") and loader.options.Distributed.numProcesses == 1  # type: ignore[attr-defined]
    if type(loader).__iter__ is not DataLoader.__iter__ and not is_poptorchs:
        yield f"is a {type(loader).__name__}, whose own __iter__ would not run. Give a plain DataLoader."
    batches: Any = loader.batch_sampler
    if batches is None:
        yield "has batch_size=None, but the ipu group makes the batches. Give single samples, and any batch_size."
    elif type(batches) is not BatchSampler:
        yield (
            f"has the batch_sampler {type(batches).__name__}, but the ipu group makes the batches. Give a `sampler`: "
            "each ipu.micro_batch of its indices in a row make a batch."
        )
    elif isinstance(batches.sampler, DistributedSampler) and batches.sampler.num_replicas > 1:
        yield "has a DistributedSampler, but the run shares the samples out itself. Use shuffle=True."
    elif not isinstance(loader.dataset, IterableDataset) and not isinstance(batches.sampler, Sized):
        yield f"has the sampler {type(batches.sampler).__name__}, which needs __len__ to say how long an epoch is."


def _parts(given: Any, is_training: bool) -> Parts:
    if not isinstance(given, DataLoader):
        return Parts(given, shuffles=is_training)
    dataset: Any = given.dataset
    collate = None if given.collate_fn is default_collate else given.collate_fn
    sampler = given.batch_sampler.sampler  # type: ignore[union-attr]
    if isinstance(dataset, IterableDataset):
        return Parts(dataset, collate)
    is_whole = isinstance(dataset, Sized) and len(sampler) == len(dataset)
    if is_whole and type(sampler) is SequentialSampler:
        return Parts(dataset, collate)
    is_shuffle = type(sampler) is RandomSampler and not sampler.replacement and len(sampler.data_source) == len(sampler)
    if is_whole and is_shuffle and is_training:
        return Parts(dataset, collate, shuffles=True)
    return Parts(dataset, collate, sampler)


def _notes(loaders: Mapping[str, Any], parts: Mapping[str, Parts], micro_batch: int) -> Iterator[str]:
    def values(name: str, found: Any) -> str:
        return f"{name}={' and '.join(map(str, dict.fromkeys(found)))}"

    if loaders:
        sizes = values("batch_size", (each.batch_sampler.batch_size for each in loaders.values()))
        yield f"the ipu group sets the batch size: ipu.micro_batch={micro_batch} replaces the loaders' {sizes}"
    with_workers = [each for each in loaders.values() if each.num_workers]
    if with_workers:
        unused = ", and worker_init_fn is not called" if any(each.worker_init_fn for each in with_workers) else ""
        counts = values("num_workers", (each.num_workers for each in with_workers))
        yield f"{counts} is replaced by ipu.async_loading{unused}"
    for name, loader in loaders.items():
        if parts[name].sampler is not None:
            yield f"the {name} samples are those of its {type(parts[name].sampler).__name__}"
        if name != "training" and loader.batch_sampler.drop_last:
            yield f"all {name} samples are scored, despite drop_last=True"
