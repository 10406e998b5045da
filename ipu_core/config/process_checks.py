"""Whether so many processes can share out a run's replicas and stages."""

from __future__ import annotations

from typing import Iterable, Iterator

from .schema import TENSORFLOW, Config, Ipu

_MAX_IPUS = 64
_ONLY_IN_THIS_PROCESS = ("__main__.", "ipu_core.objects.")


def stage_process_problems(config: Config) -> Iterator[str]:
    """Why the stages cannot be spread as asked, however many processes there are."""
    count, stages = config.ipu.stage_processes, config.ipu.stages
    if stages % count:
        yield (
            f"ipu.stage_processes={count} cannot share ipu.stages={stages} equally. "
            f"Use ipu.stage_processes={_either(_divisors(stages))}, or ipu.stages={stages + -stages % count}."
        )
    refused = {
        "ipu.strict=true, since Graphcore's SDK has nothing like it": config.ipu.strict,
        "device=ipu, where one process drives all the IPUs of a replica": config.device == "ipu",
        "trainer=tensorflow, since it runs on PyTorch's pipelining": config.trainer.target == TENSORFLOW,
        "distributed=horovod, since it runs on torch.distributed": config.distributed == "horovod",
    }
    for setting in (setting for setting, used in refused.items() if used and count > 1):
        yield f"ipu.stage_processes={count} cannot work with {setting}. Change that, or use ipu.stage_processes=1."


def own_process_problems(config: Config) -> Iterator[str]:
    """Why the run cannot start its processes itself, where no launcher has."""
    count = config.own_processes
    yield from process_problems(config.ipu, count)
    if count == 1:
        return
    setting = f"{'processes' if config.processes else 'ipu.stage_processes'}={count}"
    if config.ipu.stage_processes == 1 and config.device == "ipu":
        yield f"{setting} cannot work with device=ipu. On IPUs, start several processes with poprun."
    if config.ipu.stage_processes == 1 and config.distributed == "horovod":
        yield f"{setting} uses torch's launcher, so it cannot work with distributed=horovod. Use horovodrun for that."
    for each in (each for each in config.components if each.target.startswith(_ONLY_IN_THIS_PROCESS)):
        what = str(each) if each.target.startswith("__main__.") else f"the {each.group} given as a Python object"
        yield (
            f"{setting} starts new processes, which would not have {what}. Put it in a module, and name that in "
            f"{each.group}._target_."
        )


def process_problems(ipu: Ipu, processes: int) -> Iterator[str]:
    """Why so many processes cannot share the replicas. Each group of `ipu.stage_processes` takes an equal number."""
    each = ipu.stage_processes
    groups, left_over = divmod(processes, each)
    possible_groups = _divisors(ipu.replicas)
    counts = _either(each * count for count in possible_groups)
    if left_over:
        fitting = [count for count in _divisors(ipu.stages) if processes / count in possible_groups]
        yield (
            f"ipu.stage_processes={each} needs a multiple of {each} processes, but the run has {processes}. "
            f"Use {counts} processes{f', or ipu.stage_processes={_either(fitting)}' if fitting else ''}."
        )
    elif ipu.replicas % groups:
        sharers = f"{processes} processes" if each == 1 else f"{groups} groups of ipu.stage_processes={each}"
        yield (
            f"ipu.replicas={ipu.replicas} is the total, which {sharers} cannot share equally. Use "
            f"ipu.replicas={ipu.replicas + -ipu.replicas % groups}, or {counts} process{'' if counts == '1' else 'es'}."
        )
    elif ipu.ipus > _MAX_IPUS * processes:
        most = _MAX_IPUS * each // ipu.stages * groups
        remedy = f"ipu.replicas={most}" if most else f"ipu.stages={_MAX_IPUS * each}"
        yield (
            f"ipu.stages={ipu.stages} x ipu.replicas={ipu.replicas} = {ipu.ipus} IPUs, but one process can have "
            f"at most {_MAX_IPUS}. Use {remedy} or fewer."
        )


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _either(numbers: Iterable[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
