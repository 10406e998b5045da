"""`ipu-core train`, and `train.py`: Hydra composes, we check, and only then is torch imported."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, Iterator, Sequence

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from ipu_core import processes
from ipu_core.config import InputError, hydra_errors, load_config
from ipu_core.config import patching as hydra_shortcuts
from ipu_core.config.compose import importing_from, overlaid_conf
from ipu_core.config.groups import CONF
from ipu_core.imports import import_for_good
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs.folder import check_unused
from ipu_core.runs.storage import StorageError
from ipu_core.sweeps.hydra_jobs import check_shown_keys, resolved_values
from ipu_core.sweeps.launcher import SweepLauncher
from ipu_core.workflows import exits
from ipu_core.workflows import launch as launches

_new_folders: list[Path] = []  # Those that Hydra is about to make, the deepest first.


def train(arguments: Sequence[str]) -> int:
    codes: list[int] = []

    def announce() -> None:
        for folder in own_conf if launches.launch().rank == 0 else ():
            print(f"Config from {folder} comes before the package's.")

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(composed: DictConfig) -> None:
        announce()
        codes.append(_run_job(composed))

    sweep = SweepLauncher(announce)  # Under -m, it takes the place of `job`.
    try:
        arguments = hydra_errors.with_overrides_together(arguments)
        hydra_errors.check_option_names(arguments)
        with signals.noted(), _hydra_reading(arguments), overlaid_conf(arguments) as own_conf:
            with hydra_shortcuts.taken(), sweep.installed():
                job()
            if get_args_parser().parse_args().cfg:
                check_shown_keys()
    except InputError as error:
        return exits.refuse(error)
    except Interrupted as stop:
        return exits.SIGNALLED + stop.signal_number
    except BrokenPipeError:  # As under `--help | head`.
        return exits.SIGNALLED + signal.SIGPIPE
    except hydra_errors.ERRORS as error:
        return exits.refuse(hydra_errors.explain(error))
    finally:
        while _new_folders:
            with contextlib.suppress(OSError):
                _new_folders.pop(0).rmdir()  # Only a refusal leaves one empty.
        if "torch" not in sys.modules:  # Nothing ran here, and Python's last collection is a tenth of such a start.
            atexit.register(gc.freeze)
    return max(codes, default=sweep.exit_code)


class CheckBeforeWriting(Callback):
    """Refuses bad settings before Hydra makes a folder. It exits, since Hydra swallows a callback's errors."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            launches.check_replicas(load_config(resolved_values(config), processes=None))
            if launches.launch().size == 1:  # Several leave it to the first, once they have met.
                check_unused(Path(config.hydra.run.dir).absolute())
            for override in config.hydra.overrides.task:
                if override.lstrip("+").startswith("sweep."):
                    raise InputError(f"{override} is for sweeps. Add -m.")
            _note_new_folders(config.hydra.run.dir)
        except InputError as error:
            sys.exit(exits.refuse(error))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            launches.require_one_process("A sweep")
        except InputError as error:
            sys.exit(exits.refuse(error))
        folder = Path(config.hydra.sweep.dir)
        if (folder / "multirun.yaml").exists():
            sys.exit(exits.refuse(InputError(f"{folder} already holds a sweep. Give another hydra.sweep.dir.")))
        _note_new_folders(config.hydra.sweep.dir)


def _note_new_folders(name: str) -> None:
    folder = Path(name).absolute()
    _new_folders.extend(each for each in (folder, *folder.parents) if not os.path.lexists(each))


def _run_job(composed: DictConfig) -> int:
    settings = HydraConfig.get()
    path = Path(settings.runtime.output_dir)
    try:
        resolved = resolved_values(composed)
        config = load_config(resolved, processes=None)
        launches.check_replicas(config)

        from ipu_core.runs.progress import ConsoleHandler, logging_to

        run = import_for_good("ipu_core.training.run").run

        overridden = {override.partition("=")[0].lstrip("+") for override in settings.overrides.task}
        with logging_to(ConsoleHandler()), importing_from(settings.runtime.cwd, config):
            return launches.in_every_process(
                config, lambda: run(config, resolved, launches.shared_folder(path), overridden)
            )
    except StorageError as error:
        return exits.fail(error)
    except InputError as error:
        return exits.refuse(error)
    except Exception:
        traceback.print_exc()
        return exits.FAILED
    finally:
        with contextlib.suppress(OSError):
            if processes.is_first():
                path.rmdir()  # If Hydra made it, and it is still empty.


@contextlib.contextmanager
def _hydra_reading(arguments: Sequence[str]) -> Iterator[None]:
    """Hydra takes its arguments only from `sys.argv`, and lets errors out only under this variable."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = [argv[0], *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        if full_error is None:
            del os.environ["HYDRA_FULL_ERROR"]
        else:
            os.environ["HYDRA_FULL_ERROR"] = full_error
