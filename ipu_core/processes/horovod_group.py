"""Collectives from Horovod."""

from __future__ import annotations

import importlib
import os
import time
from typing import Any

from torch import Tensor

from .group import Pending, Several
from .launch import Launch, LaunchError

_SECONDS_BETWEEN_POLLS = 1e-4


class HorovodGroup(Several):
    library = "horovod"

    def __init__(self, launch: Launch) -> None:
        os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")  # It would take a long compile for a fault.
        try:
            self._hvd: Any = importlib.import_module("horovod.torch")
            self._hvd.init()
        except (ImportError, AttributeError, OSError) as error:
            raise LaunchError(f"Horovod's PyTorch part does not load ({error}). Use distributed=torch.") from error
        if self._hvd.size() != launch.size:
            raise LaunchError(
                f"{launch.launcher} started {launch.size} processes, but Horovod sees {self._hvd.size()}. Start them "
                "with horovodrun or with the MPI that Horovod was built for, or use distributed=torch."
            )
        super().__init__(launch._replace(rank=self._hvd.rank(), on_one_host=self._hvd.local_size() == launch.size))

    def _start_sum(self, flat: Tensor, number: int) -> Pending:
        return self._pending(self._hvd.allreduce_async_(flat, name=f"ipu_core.sum.{number}", op=self._hvd.Sum))

    def _start_broadcast(self, flat: Tensor, root: int, number: int) -> Pending:
        return self._pending(self._hvd.broadcast_async_(flat, root, name=f"ipu_core.broadcast.{number}"))

    def _start_gather(self, flat: Tensor) -> Pending:
        return self._pending(self._hvd.allgather_async(flat, name="ipu_core.gather"))

    def _shut_down(self) -> None:
        """Horovod does that itself, at exit."""

    def _pending(self, handle: int) -> Pending:
        def wait() -> Tensor | None:
            if self._hvd.poll(handle):
                return self._hvd.synchronize(handle)
            time.sleep(_SECONDS_BETWEEN_POLLS)
            return None

        return wait
