"""A sweep's list of its jobs, which is written before the first of them starts. It is plain data."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any, Sequence

import yaml

from ipu_core.config import InputError
from ipu_core.config.compose import overridden_keys
from ipu_core.config.limits import check_yaml
from ipu_core.config.parse import parse_section
from ipu_core.config.schema import Sweep
from ipu_core.runs.checkpoints import check_format
from ipu_core.runs.storage import replace_file

FORMAT = 1
MANIFEST = "sweep.yaml"
HYDRAS_RECORD = "multirun.yaml"

# A thousand configs take the pure Python ones many seconds.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


@dataclasses.dataclass
class Job:
    number: int
    path: Path
    overrides: list[str]
    values: dict[str, Any]  # The resolved config. Empty if Hydra could not compose it.
    problems: list[str] = dataclasses.field(default_factory=list)  # Why it is impossible.

    @property
    def overridden(self) -> set[str]:
        return overridden_keys(self.overrides)


@dataclasses.dataclass
class Manifest:
    path: Path  # The sweep's folder.
    settings: Sweep
    group: str  # In W&B.
    lists_all: bool  # Not while a sweeper has more jobs to propose.
    jobs: list[Job]

    def shows_plan_of(self, job: Job) -> bool:
        """Jobs that take turns on the terminal would fill it with much the same plan, so only the first prints one."""
        return self.settings.jobs > 1 or job is next(each for each in self.jobs if not each.problems)

    def write(self) -> None:
        jobs = [{**vars(job), "path": os.path.relpath(job.path, self.path)} for job in self.jobs]
        content = {"format": FORMAT, **vars(self), "settings": dataclasses.asdict(self.settings), "jobs": jobs}
        del content["path"]
        replace_file(self.path / MANIFEST, yaml.dump(content, Dumper=_DUMPER, sort_keys=False).encode())


def is_sweep(path: Path) -> bool:
    return any(os.path.exists(path / name) for name in (MANIFEST, HYDRAS_RECORD))


def read_manifest(path: Path) -> Manifest:
    try:
        text = (path / MANIFEST).read_bytes()
        check_yaml(text, path / MANIFEST, saved=True)
        content = yaml.load(text, _LOADER)
        check_format(content["format"], FORMAT, f"The sweep {path}")
        jobs = [
            Job(
                int(job["number"]),
                Path(os.path.normpath(path / job["path"])),
                list(map(str, job["overrides"])),
                {**job["values"]},
                list(map(str, job["problems"])),
            )
            for job in content["jobs"]
        ]
        settings = parse_section(Sweep, "sweep", content["settings"])
        return Manifest(path, settings, str(content["group"]), bool(content["lists_all"]), jobs)
    except (yaml.YAMLError, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path / MANIFEST} is damaged: {error!r}") from error


def job_names(jobs: Sequence[Job]) -> dict[int, str]:
    """Each job's number, with those of its overrides that not all jobs have."""
    shared = set.intersection(*(set(job.overrides) for job in jobs)) if jobs else set()
    own = {job.number: " ".join(each for each in job.overrides if each not in shared) for job in jobs}
    return {number: f"Job {number} ({text})" if text else f"Job {number}" for number, text in own.items()}
