"""A pytest plugin that fails the session unless its tests call a function in every package of ipu_core.

Importing a package does not count. It watches one process, so it does not work with xdist.
"""

import sys
from pathlib import Path

import pytest

import ipu_core

ROOT = Path(ipu_core.__file__).parent
EXEMPT = {
    "data/embedded",  # Data, and the script that made it.
    "portable/_startup",  # It runs only as a child process starts.
}
uncalled = {str(path.parent) for path in ROOT.rglob("__init__.py")} - {str(ROOT / name) for name in EXEMPT}


def note_call(frame, event, argument):
    folder = frame.f_code.co_filename.rpartition("/")[0]
    if folder in uncalled and not is_importing(frame):
        uncalled.remove(folder)


def is_importing(frame):
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call():
    sys.settrace(note_call if uncalled else None)  # Tracing makes a test two or three times slower.
    yield
    sys.settrace(None)


def pytest_sessionfinish(session):
    if uncalled:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    names = sorted(str(Path(folder).relative_to(ROOT.parent)) for folder in uncalled)
    terminalreporter.line(f"No test called {', '.join(names)}." if names else "The tests called every package.")
