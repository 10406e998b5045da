import logging.config
import os

# Before torch loads, and for every process that a test starts: more threads than cores cost tenfold.
os.environ["OMP_NUM_THREADS"] = "1"
# Every test is held to the SDK's rules, unless it is marked `lax`.
os.environ["IPU_CORE_STRICT"] = "1"
# MLflow starts its telemetry on import.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["DO_NOT_TRACK"] = "true"

import pytest
import torch

from ipu_core import backend


@pytest.fixture(autouse=True)
def seeded_on_the_cpu():
    torch.manual_seed(0)
    backend.select("cpu")


@pytest.fixture(autouse=True)
def handlers_left_open(monkeypatch):
    """Hydra may reset logging, and TensorFlow's handler would then close pytest's own stream."""
    monkeypatch.setattr(logging.config, "_clearExistingHandlers", lambda: None)


@pytest.fixture(autouse=True)
def lax_where_marked(request, monkeypatch):
    if request.node.get_closest_marker("lax"):
        monkeypatch.delenv("IPU_CORE_STRICT")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
