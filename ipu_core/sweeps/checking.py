"""Finding a sweep's impossible jobs before the first one starts. Each gets its reasons as `problems`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

from ipu_core.config import Config, InputError, load_config
from ipu_core.config.compose import importing_from
from ipu_core.config.data_keys import OWN_DATA
from ipu_core.config.process_checks import process_problems
from ipu_core.config.schema import TENSORFLOW
from ipu_core.processes.signals import signals
from ipu_core.runs.folder import check_unused

from .manifest import Job, job_names
from .processes import Processes
from .text import printable


def check_settings(jobs: Sequence[Job], earlier: Iterable[Job]) -> dict[int, Config]:
    """What the config alone can tell. Returns the possible jobs' configs, by number."""
    configs, owners = {}, {job.path: job.number for job in earlier}
    for job in (job for job in jobs if not job.problems):
        try:
            config = load_config(job.values)
            if owners.setdefault(job.path, job.number) != job.number:
                raise InputError(f"Job {owners[job.path]} has the same folder. Give another hydra.sweep.subdir.")
            check_unused(job.path)
            configs[job.number] = config
        except InputError as error:
            job.problems = list(error.problems)
    return configs


def check_by_preparing(processes: Processes, jobs: Sequence[Job], slots: int) -> None:
    """Load each data set once, and build on it each model and trainer that differs.

    Only a refusal makes a job impossible. One that raises or crashes here does so again when it runs, with a log.
    """
    alike = _grouped(jobs, _what_is_built)
    waiting = _grouped([each[0] for each in alike], _what_decides_the_data)
    with tempfile.TemporaryDirectory() as scratch:
        running = 0
        while running or (waiting and not signals.received):
            while waiting and running < slots and not signals.received:
                batch = waiting.pop(0)
                processes.start(batch[0].number, functools.partial(_prepare_all, batch, Path(scratch)))
                running += 1
            if signals.received:
                processes.signal(signals.received)
            running -= len(processes.ended())
        signals.raise_if_received()
        for each in alike:
            verdict = Path(scratch, str(each[0].number))
            for job in each if verdict.exists() else ():
                job.problems = json.loads(verdict.read_text())


def describe_impossible(jobs: Sequence[Job]) -> Iterator[str]:
    names = job_names(jobs)
    for alike in _grouped([job for job in jobs if job.problems], lambda job: job.problems):
        lines = [*(f"{names[job.number]}:" for job in alike), *(f"  {each}" for each in alike[0].problems)]
        yield from map(printable, lines)


def _grouped(jobs: Sequence[Job], key: Callable[[Job], Any]) -> list[list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(repr(key(job)), []).append(job)
    return list(groups.values())


def _what_decides_the_data(job: Job) -> Any:
    """The task says what a target is, and the first weights which tokenizer a text needs."""
    config = load_config(job.values)
    tokenizer = [config.weights_from, *map(config.model.arguments.get, ("pretrained", "trust_remote_code"))]
    if config.data.target == OWN_DATA:
        return config.model, config.task.target
    return config.data, config.task.target, tokenizer if "tokenizer" in config.data.arguments else None


def _what_is_built(job: Job) -> Config:
    config = load_config(job.values)
    arguments = {**config.optimizer.arguments, "lr": None, "weight_decay": None}
    return dataclasses.replace(config, seed=0, optimizer=dataclasses.replace(config.optimizer, arguments=arguments))


def _prepare_all(jobs: Sequence[Job], scratch: Path) -> int:
    import torch

    from ipu_core.assembly.components import build_data

    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    with open(os.devnull, "w") as nowhere:  # The job itself will say it all again.
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    config = load_config(jobs[0].values)
    with _noting_refusal(jobs, scratch), signals.stopping_at_once():
        with importing_from(os.getcwd(), config):
            data = build_data(config)
        for job in jobs:
            process = multiprocessing.get_context("fork").Process(target=_prepare, args=(job, data, scratch))
            process.start()
            try:
                process.join()
            finally:
                process.kill()
    return 0


def _prepare(job: Job, data: Any, scratch: Path) -> None:
    from ipu_core import backend
    from ipu_core.training.run import prepare

    config = load_config(job.values)
    with _noting_refusal([job], scratch), importing_from(os.getcwd(), config):
        if any(process_problems(config.ipu, 1)):  # No one process could build it, so only its device is checked.
            backend.select(config.device, tensorflow=config.trainer.target == TENSORFLOW, is_strict=config.ipu.strict)
            backend.check_stage_processes(config.ipu.stage_processes)
        else:
            prepare(config, job.values, job.overridden, data=data)


@contextlib.contextmanager
def _noting_refusal(jobs: Sequence[Job], scratch: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        for job in jobs:
            (scratch / str(job.number)).write_text(json.dumps(error.problems))
