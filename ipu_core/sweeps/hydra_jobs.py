"""Between Hydra's configs and a sweep's jobs."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobRuntime, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, flag_override

from ipu_core.config import InputError, hydra_errors, hydra_limits
from ipu_core.config.compose import resolved_values
from ipu_core.config.parse import parse_section
from ipu_core.config.schema import Sweep

from . import jobs
from .manifest import Job
from .scores import higher_is_better


def sweep_settings(config: DictConfig, launcher_is_ours: bool) -> Sweep:
    section = config.get("sweep", {})
    settings = parse_section(Sweep, "sweep", dict(section) if OmegaConf.is_dict(section) else section)
    hydra_limits.check_job_count(config)
    sweeper = config.hydra.sweeper
    if not launcher_is_ours and (settings.jobs > 1 or settings.stop_on_failure):
        raise InputError("sweep.jobs and sweep.stop_on_failure need hydra/launcher=processes, which is the default.")
    if settings.jobs > sweeper.get("n_jobs", settings.jobs):
        raise InputError(
            f"sweep.jobs={settings.jobs}, but the sweeper proposes only {sweeper.n_jobs} jobs at a time. "
            f"Add hydra.sweeper.n_jobs={settings.jobs}."
        )
    if settings.objective.startswith("test_"):
        raise InputError(
            f"sweep.objective={settings.objective} would choose settings by the test split, whose score would then "
            f"flatter them. Use sweep.objective=val_{settings.objective.partition('_')[2]}."
        )
    if settings.objective != "val_loss" and sweeper["_target_"].endswith(".BasicSweeper"):
        raise InputError("sweep.objective is for a sweeper that searches. Add hydra/sweeper=optuna.")
    direction = getattr(sweeper.get("direction"), "name", sweeper.get("direction"))
    wanted = {False: "minimize", True: "maximize", None: ""}[higher_is_better(settings.objective)]
    if wanted and direction in ("minimize", "maximize") and direction != wanted:
        raise InputError(
            f"The sweeper would {direction} sweep.objective={settings.objective}. "
            f"Use hydra.sweeper.direction={wanted}, or another objective."
        )
    return settings


def has_one_batch(config: DictConfig) -> bool:
    return config.hydra.sweeper["_target_"].endswith(".BasicSweeper") and not config.hydra.sweeper.max_batch_size


def compose_job(context: HydraContext, main: DictConfig, number: int, overrides: list[str]) -> tuple[Job, Any]:
    """The job, and the whole config that Hydra would run it with."""
    job = Job(number, Path(os.path.abspath(main.hydra.sweep.dir), str(number)), overrides, {})
    config, before = None, HydraConfig.instance().cfg
    try:
        with hydra_errors.explained():
            config = context.config_loader.load_sweep_config(main, overrides)
            with flag_override(config.hydra, ["struct", "readonly"], False):
                config.hydra.job.id = config.hydra.job.num = number
                HydraConfig.instance().set_config(config)
            job.path = Path(os.path.abspath(os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))))
            with flag_override(config.hydra.runtime, ["struct", "readonly"], False):
                config.hydra.runtime.output_dir = str(job.path)
            HydraConfig.instance().set_config(config)
            job.values = resolved_values(config)
        if job.path == Path(os.path.abspath(main.hydra.sweep.dir)):
            raise InputError("Its folder would be the sweep's own. Give another hydra.sweep.subdir.")
    except InputError as error:
        job.problems = list(error.problems)
    finally:
        HydraConfig.instance().cfg = before
    return job, config


def placing(job: Job, sweep_folder: Path) -> list[str]:
    """Overrides that keep a job in its listed folder, however another launcher numbers it."""
    places = {"dir": str(sweep_folder), "subdir": os.path.relpath(job.path, sweep_folder)}
    return [f"hydra.sweep.{key}={QuotedString(text, Quote.single).with_quotes()}" for key, text in places.items()]


def run_as_hydra_would(composed: bytes, job: Job, group: str, shows_plan: bool) -> int:
    """Run a job, in its own process, through Hydra's `run_job`, so that `hydra.job` and the callbacks apply."""
    config, cwd = pickle.loads(composed), os.getcwd()
    setup_globals()
    version.setbase("1.3")
    JobRuntime().set("name", config.hydra.job.name)

    def task(_: DictConfig) -> int:
        threads = config.hydra.job.env_set.get("OMP_NUM_THREADS")
        if threads:  # torch was imported before that was set.
            import torch

            torch.set_num_threads(int(threads))
        return jobs.work(job, group, cwd, shows_plan=shows_plan)

    context = HydraContext(None, Callbacks(config))  # type: ignore[arg-type]
    return run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context).return_value
