"""`ipu-core train`, and `train.py`: Hydra composes the config, we check it, and only then is torch imported."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from pathlib import Path
from typing import Any, Iterator, Sequence

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.utils import env_override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from ipu_core import processes
from ipu_core.config import Config, InputError, hydra_errors, hydra_limits
from ipu_core.config.compose import overlaid_conf, overridden_keys, resolved_values
from ipu_core.config.groups import CONF
from ipu_core.config.parse import parse
from ipu_core.config.patching import replaced
from ipu_core.config.smoke import shrunk_if_smoke
from ipu_core.processes.signals import signals
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.sweeps.launcher import SweepLauncher
from ipu_core.sweeps.manifest import HYDRAS_RECORD
from ipu_core.workflows import launch
from ipu_core.workflows.exits import show_error
from ipu_core.workflows.train import check_new_run, checked_config, start_run

# Hydra builds the callback itself, so it leaves what it has learnt here.
_new_folders: list[Path] = []  # Those that Hydra is about to make, the deepest first.
_checked: dict[str, Config] = {}  # By the `repr` of its values.


def train(arguments: Sequence[str]) -> int:
    codes: list[int] = []

    def announce() -> None:
        for folder in own_conf if launch.detect().rank == 0 else ():
            print(f"Config from {folder} comes before the package's.")

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(composed: DictConfig) -> None:
        announce()
        codes.append(_run_job(composed))

    sweep = SweepLauncher(announce)  # Under -m, it takes the place of `job`.
    arguments = hydra_errors.with_overrides_together(arguments)
    hydra_errors.check_option_names(arguments)
    flags = get_args_parser().parse_args(arguments)
    try:
        with hydra_errors.explained(), signals.noted(), _hydra_reading(arguments, flags):
            with overlaid_conf(flags.config_dir) as own_conf, sweep.installed():
                job()
            if flags.cfg:
                _warn_of_unknown_keys()
    finally:
        _checked.clear()
        while _new_folders:
            with contextlib.suppress(OSError):
                _new_folders.pop(0).rmdir()  # Only a refusal leaves one empty.
    return max(codes, default=sweep.exit_code)


class CheckBeforeWriting(Callback):
    """Refuses bad settings before Hydra makes a folder. It exits, since Hydra swallows a callback's errors."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            _check_once(resolved_values(config))
            check_new_run(Path(config.hydra.run.dir).absolute(), config.hydra.overrides.task)
        except InputError as error:
            sys.exit(show_error(error))
        _note_new_folders(config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            launch.require_one_process("A sweep")
            folder = Path(config.hydra.sweep.dir)
            if (folder / HYDRAS_RECORD).exists():
                raise InputError(f"{folder} already holds a sweep. Give another hydra.sweep.dir.")
        except InputError as error:
            sys.exit(show_error(error))
        _note_new_folders(config.hydra.sweep.dir)


def _note_new_folders(name: str) -> None:
    folder = Path(name).absolute()
    _new_folders.extend(each for each in (folder, *folder.parents) if not os.path.lexists(each))


def _check_once(values: dict[str, Any]) -> Config:
    """The job reuses the callback's check. A user's config.yaml may lack the callback, or resolve anew in the job."""
    if repr(values) not in _checked:
        _checked[repr(values)] = checked_config(values)
    return _checked[repr(values)]


def _run_job(composed: DictConfig) -> int:
    settings = HydraConfig.get()
    path = Path(settings.runtime.output_dir)
    try:
        values, overridden = resolved_values(composed), overridden_keys(settings.overrides.task)
        with logging_to(ConsoleHandler()):
            return start_run(_check_once(values), values, path, overridden, settings.runtime.cwd)
    except Exception as error:  # Else it would be reworded as a mistake in the config.
        return show_error(error)
    finally:
        with contextlib.suppress(OSError):
            if processes.is_first():
                path.rmdir()  # If Hydra made it, and it is still empty.


def _warn_of_unknown_keys() -> None:
    """Check the config that --cfg has shown. Showing any config succeeds, finished or not."""
    values: Any = OmegaConf.to_container(HydraConfig.get()._get_parent())  # type: ignore[attr-defined]
    values.pop("hydra", None)  # --cfg job has taken it out already.
    try:
        parse(shrunk_if_smoke(values))
    except InputError as error:
        for problem in error.problems:
            if re.match(r"Unknown key |\S+ is not a key ", problem):
                print(f"Warning: a run would be refused. {problem}", file=sys.stderr)


@contextlib.contextmanager
def _hydra_reading(arguments: Sequence[str], flags: Any) -> Iterator[None]:
    """Hydra takes its arguments only from `sys.argv`, and lets errors out only under HYDRA_FULL_ERROR."""
    with contextlib.ExitStack() as stack, env_override({"HYDRA_FULL_ERROR": "1"}), hydra_limits.applied(flags.resolve):
        stack.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *arguments]
        if flags.help:
            stack.enter_context(replaced(ConfigLoaderImpl, "get_group_options", _group_options))
        yield


def _group_options(loader: ConfigLoaderImpl, group_name: str, results_filter: Any = ObjectType.CONFIG) -> list[str]:
    """--help asks this a hundred times, and Hydra would set up a composition for each, which takes most of its time."""
    return loader.repository.get_group_options(group_name, results_filter)
