"""Where a signal's exception may be raised."""

import signal
import time

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_core.processes.signals import Interrupted, signals


def test_a_stop_at_once_waits_until_torchs_dispatch_has_returned():
    class Signalled(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), settings=None):
            signal.raise_signal(signal.SIGTERM)
            return function(*arguments, **settings or {})

    x, results = torch.ones(()), []
    with pytest.raises(Interrupted, match="SIGTERM"), signals.noted(), signals.stopping_at_once():
        try:
            with Signalled():
                x.add_(1)
            time.sleep(60)
        finally:
            results.append(x.item())
    assert results == [2]
