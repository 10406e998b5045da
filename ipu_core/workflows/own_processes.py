"""A run whose processes we start ourselves. To the caller, it returns and raises as a run in its own process does."""

from __future__ import annotations

import contextlib
import functools
import logging
from typing import Any, Callable, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from ipu_core import processes
from ipu_core.config import Config, InputError
from ipu_core.imports import import_for_good
from ipu_core.processes import Failure, ProcessFailed, local
from ipu_core.processes.signals import Interrupted, signals
from ipu_core.processes.worker import Starter
from ipu_core.runs import outcome
from ipu_core.runs.progress import ConsoleHandler, logging_to
from ipu_core.runs.storage import StorageError

_log = logging.getLogger(__name__)


class _Ending(NamedTuple):
    code: int
    shown: list[str]  # The errors that process 0 has printed.
    raised: list[str]  # What an exception from the work said. Nothing has printed it.


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:
            self.messages.append(record.getMessage())


def in_own_processes(config: Config, work: Callable[[], int]) -> int:
    """`work` must pickle. Returns its exit code."""
    settings = HydraConfig.instance().cfg
    consoles = [each for each in logging.getLogger("ipu_core").handlers if isinstance(each, ConsoleHandler)]
    filters = [each for console in consoles for each in console.filters]
    task = functools.partial(_in_each, config, work, settings and OmegaConf.to_container(settings), filters)
    code, shown, raised = local.launch(config.own_processes, task)
    for message in shown:
        _log.error(message, extra={"was_shown": True})  # The Python API puts them in its exception.
    if not raised:
        return code
    if code > outcome.SIGNALLED:
        raise Interrupted(code - outcome.SIGNALLED)
    raise InputError(*raised) if code == outcome.BAD_INPUT else ProcessFailed(Failure(0, " ".join(raised)))


def _in_each(
    config: Config, work: Callable[[], int], hydra_settings: Any, filters: list[Any], starter: Starter
) -> None:
    if hydra_settings:  # A user's code may ask Hydra for the run's folder.
        setup_globals()
        HydraConfig.instance().cfg = OmegaConf.create(hydra_settings)
    distributed = import_for_good("ipu_core.training.distributed")
    console, errors = ConsoleHandler(), _Errors()
    console.filters = filters
    raised: list[str] = []

    def attempt() -> int:
        # Only now that all have met can process 0 stop the others in good order.
        held.enter_context(signals.noted())
        starter.take_signals()
        try:
            return work()
        except (Interrupted, Exception) as error:
            _, cause, code = distributed.stop_others(error)
            raised.extend(_said_by(cause))
            return code

    with logging_to(console), logging_to(errors), contextlib.ExitStack() as held:
        try:
            code = distributed.in_every_process(config, attempt)
        except InputError as error:  # They could not meet.
            code, raised = outcome.BAD_INPUT, list(error.problems)
        starter.answer(_Ending(code, errors.messages, raised))
        # The code has gone in the answer. After an exit with any but 0, the launcher would end the others.
        processes.leave(code)


def _said_by(error: BaseException) -> list[str]:
    if isinstance(error, InputError):
        return list(error.problems)
    return [str(error) if isinstance(error, (ProcessFailed, StorageError)) else f"{type(error).__name__}: {error}"]
