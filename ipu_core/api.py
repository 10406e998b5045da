"""The Python API: `ipu_core.train`, `ipu_core.load` and the `Run` that both return."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import random
import signal
import sys
import threading
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, Sequence, Union

from omegaconf import DictConfig, open_dict

from ipu_core import objects
from ipu_core.config import InputError
from ipu_core.config.compose import composing, overridden_keys, resolved_values
from ipu_core.processes import ProcessFailed
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.runs import outcome
from ipu_core.runs.folder import CONFIG, read_metrics
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.saved import open_run
from ipu_core.workflows.evaluate import evaluate, reopen_to_evaluate
from ipu_core.workflows.launch import require_one_process
from ipu_core.workflows.reopen import reopen, reopen_to_resume
from ipu_core.workflows.train import check_new_run, checked_config, resume_run, start_run

if TYPE_CHECKING:
    from torch import nn

_Path = Union[str, "os.PathLike[str]"]

# Calls take turns, since a run uses the whole process's random generators and logger.
_turn = threading.RLock()


class RunError(Exception):
    """A run failed, diverged or missed a requirement. `run` is None if it was stopped before it had a folder."""

    def __init__(self, message: str, run: Run | None = None, exit_code: int = outcome.FAILED) -> None:
        super().__init__(message)
        self.run = run
        self.exit_code = exit_code


def train(*overrides: str, model: Any = None, data: Any = None, task: Any = None) -> Run:
    """Train as `ipu-core train` does with these overrides. An object replaces its whole group of the config.

    `model` is an `nn.Module`, of which a copy is trained, `data` a pair of Datasets or DataLoaders or a
    LightningDataModule, and `task` a function of the model and a batch. Each may also be whatever its `_target_` could
    name. Bad settings raise `InputError`, and a run that does not finish well raises `RunError`.
    """
    given = _by_group(model, data, task)
    _check_overrides(overrides, given)
    with _turn, composing(overrides) as composed:
        _refuse_hydra_settings(composed)
        with open_dict(composed):
            composed.update({group: {"_target_": objects.target(group)} for group in given})
        values, folder = resolved_values(composed), Path(os.path.abspath(composed.hydra.run.dir))
    config = checked_config(values)
    check_new_run(folder, overrides)
    run = Run(folder, given, trust_code=True)
    return run._train(lambda: start_run(config, values, folder, overridden_keys(overrides), os.getcwd()))


def load(folder: _Path, *, model: Any = None, data: Any = None, task: Any = None, trust_code: bool = False) -> Run:
    """Open a run's folder, which runs no code. Give again any objects that the run was trained with.

    `trust_code` lets the run's methods import the user's code that its config names, as `--trust-code` does.
    """
    saved, given = open_run(Path(folder)), _by_group(model, data, task)
    for group in given:
        if group not in objects.groups_in(saved.values):
            raise InputError(f"The {group} of {saved.path} comes from its config.yaml, so load takes no {group}=.")
    return Run(saved.path, given, trust_code)


class Run:
    """A run's folder, from `train` or `load`. Each property reads the folder as it is now."""

    def __init__(self, folder: Path, given: Mapping[str, Any], trust_code: bool) -> None:
        self.folder = folder
        self._given = given
        self._trust_code = trust_code

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        return open_run(self.folder).summary

    @property
    def config(self) -> dict[str, Any]:
        return open_run(self.folder).values

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step."""
        return read_metrics(self.folder)

    def resume(self, *overrides: str) -> Run:
        """Continue from the last checkpoint, as `ipu-core resume` does. Returns this run."""
        _check_overrides(overrides, self._given)
        return self._train(lambda: resume_run(reopen_to_resume(self.folder, overrides, self._trust_code), os.getcwd()))

    def evaluate(self, *overrides: str, checkpoint: str | None = None, split: str = "val") -> dict[str, Any]:
        """What `ipu-core evaluate --json` prints, but for the picture: it writes nothing."""
        _check_overrides(overrides, {})
        with _calling(self._given):
            return evaluate(reopen_to_evaluate(self.folder, overrides, self._trust_code), checkpoint, split).result

    def predict(
        self,
        files: _Path | Iterable[_Path] = (),
        *,
        text: str | Iterable[str] | None = None,
        text_pair: str | Iterable[str] | None = None,
        top: int | None = None,
        decimal: str | None = None,
        checkpoint: str | None = None,
    ) -> list[dict[str, Any]]:
        """What `ipu-core predict --json` prints for these files, folders or texts. Bad input raises InputError."""
        from ipu_core.inference.inputs import Request
        from ipu_core.workflows.predict import predicting

        def refuse(error: InputError) -> None:
            raise error

        paths = [os.fspath(each) for each in ([files] if isinstance(files, (str, os.PathLike)) else files)]
        texts = [None if x is None else [x] if isinstance(x, str) else list(x) for x in (text, text_pair)]
        with _calling(self._given):
            opened = reopen(self.folder, [], self._trust_code)
            with predicting(opened, checkpoint, Request(paths, top, decimal, *texts), refuse) as predictions:
                return list(predictions.results)

    def generate(self, prompt: str, *, checkpoint: str | None = None, **sampling: Any) -> str:
        """What `ipu-core generate` prints. `sampling` are its flags, as in `max_tokens=50, top_k=10`."""
        from ipu_core.inference.generate import Sampling
        from ipu_core.workflows.generate import generate

        with _calling(self._given):
            return generate(reopen(self.folder, [], self._trust_code), checkpoint, prompt, Sampling(**sampling))

    def model(self, *, checkpoint: str | None = None) -> nn.Module:
        """A new PyTorch model with the trained weights: in float32, on the CPU and in evaluation mode."""
        from torch import nn

        from ipu_core import backend
        from ipu_core.assembly.network import build_network
        from ipu_core.inference.kinds import inputs_of
        from ipu_core.lightning_objects import defines
        from ipu_core.workflows.predict import using_weights

        with _calling(self._given):
            opened = reopen(self.folder, [], self._trust_code)
            with using_weights(opened, checkpoint) as (weights, _):
                backend.select("cpu")
                data: Any = types.SimpleNamespace(model_arguments=lambda configured: {}, datamodule=None, train=())
                given = self._given.get("model")
                if not isinstance(given, nn.Module) or defines(given, "setup"):  # Nothing else needs the data's sizes.
                    data = inputs_of(opened.run, opened.config).data
                network = build_network(opened.config.model, opened.config.seed, data, weights, config=opened.config)
                return network.model.float().cpu().eval()

    def _train(self, work: Callable[[], int]) -> Run:
        """Call `work`, and turn its exit code into an exception."""
        with _calling(self._given) as console, signals.noted():
            stop = None
            try:
                code = work()
            except Interrupted as interrupted:
                stop = interrupted.signal_number
            except ProcessFailed as failed:
                code = outcome.FAILED
                console.errors.append(str(failed))
            stop = signals.received or stop
        if stop:
            raise KeyboardInterrupt if stop == signal.SIGINT else Interrupted(stop)
        if code == outcome.BAD_INPUT:
            raise InputError(self.summary["error"])
        if code != outcome.FINISHED:
            run = self if (self.folder / CONFIG).exists() else None
            raise RunError("\n".join(console.errors), run, code) from console.cause
        return self


class _Console(ConsoleHandler):
    """Prints as the commands do, and keeps the errors for an exception."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []
        self.cause: BaseException | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.cause = record.exc_info[1]
        elif record.levelno >= logging.ERROR:
            self.errors.append(record.getMessage())
        super().emit(record)


@contextlib.contextmanager
def _calling(given: Mapping[str, Any]) -> Iterator[_Console]:
    """Set the process up as a command does, and afterwards put back what a run changes."""
    require_one_process("The Python API")
    import numpy as np
    import torch

    console = _Console()
    with _turn, contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        for name in ("pytorch_lightning", "lightning_fabric"):
            if name in sys.modules:
                undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)  # `import_for_good` would keep the caller's garbage for ever.
        with objects.given(given), logging_to(console):
            yield console


def _by_group(*values: Any) -> dict[str, Any]:
    return {group: value for group, value in zip(objects.GROUPS, values) if value is not None}


def _check_overrides(overrides: Sequence[Any], given: Mapping[str, Any]) -> None:
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(f'Give each override as a string of its own, such as "epochs=2", not {override!r}.')
    for key in sorted(overridden_keys(overrides)):
        group = key.partition(".")[0]
        if group in given:
            raise InputError(f"The override of {key} would be ignored, since the {group} is given as an object.")
        if group.partition("/")[0] == "hydra" and key != "hydra.run.dir":
            raise InputError(f"{key} is for the command line. Of Hydra's keys, Python takes only hydra.run.dir.")
    for group, value in given.items():
        if isinstance(value, str):
            raise InputError(f'{group}= takes an object. To choose an option, give the override "{group}={value}".')


def _refuse_hydra_settings(composed: DictConfig) -> None:
    """A user's config files may ask for things that only `hydra.main` does."""
    hydra = composed.hydra
    asked = {
        "hydra.mode": hydra.mode and hydra.mode.name == "MULTIRUN",
        "hydra.job.chdir": hydra.job.chdir,
        "hydra.job.env_set": hydra.job.env_set,
        "hydra.callbacks": set(hydra.callbacks) - {"check"},
    }
    for key in filter(asked.get, asked):
        raise InputError(f"The config sets {key}, which only the command `ipu-core train` applies.")
