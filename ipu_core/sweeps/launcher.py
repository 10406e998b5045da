"""The Hydra launcher that every sweep goes through. It checks the jobs and lists them, and then has them run."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import secrets
import sys
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import ConfigCompositionException
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from ipu_core.config import InputError, load_config
from ipu_core.config.hydra_limits import apply_overrides
from ipu_core.config.patching import replaced
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import RunFolder
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.scores import other_scores
from ipu_core.workflows.exits import show_error

from . import checking, hydra_jobs, jobs
from .finish import conclude
from .manifest import HYDRAS_RECORD, MANIFEST, Job, Manifest
from .processes import Processes
from .results import result_of
from .running import imports_of, run_jobs

_OURS = "ipu_core.cli.launcher.SweepLauncher"
_BASIC = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"
_JOBS_BETWEEN_LINES = 100
_hydras_launcher = Plugins.instantiate_launcher
_hydras_load = ConfigLoaderImpl.load_configuration

_log = logging.getLogger(__name__)


class _Stopped(Exception):
    """Ends the sweeper's loop. The reason has been shown."""


def _load(loader: ConfigLoaderImpl, config_name: Any, overrides: Any, run_mode: RunMode, **options: Any) -> DictConfig:
    """A sweep's own config has the default option of each swept group. So only its jobs can judge the other keys."""

    def apply(overrides: Sequence[Any], config: DictConfig) -> None:
        for each in overrides:
            try:
                apply_overrides([each], config)
            except ConfigCompositionException:
                if run_mode != RunMode.MULTIRUN or each.key_or_group.startswith(("hydra", "sweep.")):
                    raise

    with replaced(ConfigLoaderImpl, "_apply_overrides_to_config", staticmethod(apply)):
        return _hydras_load(loader, config_name, overrides, run_mode, **options)


class SweepLauncher(Launcher):
    """It runs the jobs in processes of its own, or hands them to the launcher that the user chose."""

    def __init__(self, announce: Callable[[], None]) -> None:
        self.exit_code = outcome.FINISHED
        self._announce = announce
        self._sweep: Manifest | None = None
        self._codes: dict[int, int] = {}
        self._held = contextlib.ExitStack()
        self._processes = self._held.enter_context(contextlib.closing(Processes()))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Hydra has no hook that sees a sweep's jobs under every launcher, so three of its methods are replaced."""

        def instantiate(plugins: Plugins, **arguments: Any) -> Launcher:
            self.setup(**arguments)
            return self

        loading = replaced(ConfigLoaderImpl, "load_configuration", _load)
        launching = replaced(Plugins, "instantiate_launcher", instantiate)
        validating = replaced(Sweeper, "validate_batch_is_legal", lambda *_: None)  # It stops at the first bad job.
        with loading, launching, validating, self._held, self._concluding():
            yield

    @contextlib.contextmanager
    def _concluding(self) -> Iterator[None]:
        codes = []
        try:
            yield
            if self._sweep and not self._sweep.lists_all:
                self._sweep.lists_all = True
                self._sweep.write()
        except (Interrupted, Exception) as error:
            if self._sweep is None:
                raise
            if isinstance(error, InputError):
                codes.append(show_error(error))
            elif not isinstance(error, (Interrupted, _Stopped)):
                print(f"Error: The sweep ended early. {type(error).__name__}: {error}", file=sys.stderr)
                codes.append(outcome.FAILED)
        if self._sweep:
            self._processes.close()
            with logging_to(ConsoleHandler()):
                self.exit_code = conclude(self._sweep, self._codes) or max(codes, default=outcome.FINISHED)

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._announce()
        self._context, self._config = hydra_context, config
        self._path = Path(os.path.abspath(config.hydra.sweep.dir))
        if (self._path / MANIFEST).exists():
            raise InputError(
                f"{self._path} already holds a sweep. Give another hydra.sweep.dir. `ipu-core resume` continues it."
            )
        self._target = config.hydra.launcher["_target_"]
        self._settings = hydra_jobs.sweep_settings(config, launcher_is_ours=self._target == _OURS)
        self._other = None
        if self._target != _OURS:
            task = functools.partial(jobs.work_for_launcher, self._path, self._target == _BASIC)
            self._other = _hydras_launcher(Plugins.instance(), hydra_context, task, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        with logging_to(ConsoleHandler()):
            batch, composed = self._admit(job_overrides, initial_job_idx)
            possible = [job for job in batch if not job.problems]
            if self._other is None:
                self._run_here(possible, composed)
        if self._other and possible:
            with contextlib.nullcontext() if self._target == _BASIC else signals.stopping_at_once():
                placed = [[*job.overrides, *hydra_jobs.placing(job, self._path)] for job in possible]
                for job, returned in zip(possible, self._other.launch(placed, initial_job_idx)):
                    self._codes[job.number] = returned.return_value
        signals.raise_if_received()
        if self._settings.stop_on_failure and any(self._codes.values()):
            raise _Stopped
        return [self._returned(job) for job in batch]

    def _admit(self, overrides: Sequence[Sequence[str]], first: int) -> tuple[list[Job], dict[int, bytes]]:
        """Check a batch, and add it to the list. A refusal of the first leaves nothing behind."""
        try:
            batch, composed = self._checked(overrides, first)
            self._judge(batch)
        except (InputError, Interrupted):
            with contextlib.suppress(OSError):
                if self._sweep is None:
                    (self._path / HYDRAS_RECORD).unlink()
                    self._path.rmdir()
            raise
        if self._sweep is None:
            self._held.enter_context(contextlib.closing(RunFolder(self._path, None)))
            group = f"{self._path.name}-{secrets.token_hex(3)}"
            self._sweep = Manifest(self._path, self._settings, group, hydra_jobs.has_one_batch(self._config), [])
            _log.info(f"Sweep folder: {self._path}")
        self._sweep.jobs += batch
        self._sweep.write()
        return batch, composed

    def _checked(self, overrides: Sequence[Sequence[str]], first: int) -> tuple[list[Job], dict[int, bytes]]:
        _log.info(f"Checking {len(overrides)} job{'s' if len(overrides) > 1 else ''}.")
        batch, composed = [], {}
        for number, own in enumerate(overrides, first):
            job, config = hydra_jobs.compose_job(self._context, self._config, number, list(own))
            batch.append(job)
            composed[number] = pickle.dumps(config) if self._other is None else b""
            signals.raise_if_received()
            if len(batch) % _JOBS_BETWEEN_LINES == 0:
                _log.info(f"Read the configs of {len(batch):,} of {len(overrides):,} jobs.")
        configs = checking.check_settings(batch, self._sweep.jobs if self._sweep else ())
        if any(config.sweep != self._settings for config in configs.values()):
            raise InputError("The keys under sweep hold for all of its jobs, and so cannot be swept.")
        # Another launcher's jobs may run where the data and the devices are not this machine's.
        if configs and self._other is None:
            self._processes.preload([hydra_jobs.__name__, *imports_of(list(configs.values()))])
            preparable = [job for job in batch if not job.problems]
            if not (self._config.hydra.job.chdir or self._config.hydra.job.env_set):
                checking.check_by_preparing(self._processes, preparable, self._settings.jobs)
        return batch, composed

    def _judge(self, batch: Sequence[Job]) -> None:
        impossible = sum(bool(job.problems) for job in batch)
        if not impossible:
            return
        listing = "\n".join([f"{impossible} of {len(batch)} jobs cannot run.", *checking.describe_impossible(batch)])
        if impossible == len(batch) and hydra_jobs.has_one_batch(self._config):
            raise InputError(listing)
        if self._sweep is None and not self._settings.skip_impossible:
            raise InputError(f"{listing}\nNothing was started. To run the others, add sweep.skip_impossible=true.")
        _log.warning(f"Warning: {listing}\nThey are skipped.")

    def _run_here(self, possible: Sequence[Job], composed: dict[int, bytes]) -> None:
        assert self._sweep is not None
        run, sweep = hydra_jobs.run_as_hydra_would, self._sweep
        tasks = [
            (job, functools.partial(run, composed[job.number], job, sweep.group, sweep.shows_plan_of(job)))
            for job in possible
        ]
        configs = [load_config(job.values) for job in possible]
        self._codes.update(run_jobs(self._processes, sweep, tasks, configs))

    def _returned(self, job: Job) -> JobReturn:
        """A job that failed has no value. It raises in the sweeper only if that was told how many may fail."""
        result, objective = result_of(job), self._settings.objective
        returned = JobReturn(overrides=job.overrides, status=JobStatus.COMPLETED)
        returned.return_value = result.score(objective)
        # Every summary has these keys, whatever its task.
        has = [name for name, x in result.summary.items() if x is not None or name not in ("val_accuracy", "val_loss")]
        searches = not self._config.hydra.sweeper["_target_"].endswith(".BasicSweeper")
        if result.status == "finished" and objective not in has and searches:
            named = [name for name in has if name.startswith(("val_", "train_"))]
            scores = ", ".join(dict.fromkeys([*named, *other_scores(result.summary)]))
            raise InputError(f"sweep.objective={objective} is not in a job's summary, which has {scores}.")
        if result.status != "finished" and self._config.hydra.sweeper.get("max_failure_rate"):
            returned.status, returned.return_value = JobStatus.FAILED, _Stopped(result.error)
        return returned
