"""Each test here compares a device with the emulation on the CPU.

`pytest -m ipu` and `pytest -m cuda` run them for real. Their `rehearsal` cases have the CPU's emulation on both sides.
Those show that a test's own logic runs, and prove nothing about any hardware.
"""

import pytest

from ipu_core import backend
from ipu_core.config import InputError


@pytest.fixture
def device(request):
    """What `device=` should be for the side under test."""
    name = "cpu" if request.param == "rehearsal" else request.param
    try:
        backend.select(name)
    except InputError as error:
        pytest.skip(str(error))
    yield name
    backend.select("cpu")
