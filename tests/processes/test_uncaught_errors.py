"""Only an error that ends the program counts as its process's failure."""

import pytest
from helpers import python

PROGRAM = """
import atexit
from ipu_core.processes.lifeline import uncaught_error

atexit.register(lambda: print("uncaught:", repr(uncaught_error())))

def test_it():
    raise KeyError(7)

if __name__ == "__main__":
    import pytest  # Having it loaded changes nothing.
    test_it()
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("program.py", "KeyError(7)"),
        ("-m program", "KeyError(7)"),
        ("-i program.py", "None"),
        ("-m pytest -s program.py", "None"),
    ],
)
def test_an_error_that_a_prompt_or_a_test_runner_survives_is_no_failure(arguments, expected, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = python(*arguments.split(), cwd=tmp_path, input="")
    assert "KeyError: 7" in result.stdout + result.stderr
    assert f"uncaught: {expected}" in result.stdout
