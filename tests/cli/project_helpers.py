"""What the tests of new projects share."""

import shlex

import yaml

TEMPLATES = ("images", "table", "text", "lightning")


def gate_of(project):
    """The overrides with which the project's CI trains."""
    workflow = yaml.safe_load((project / ".github/workflows/train.yml").read_text())
    program, command, *overrides = shlex.split(workflow["jobs"]["train"]["steps"][-1]["run"])
    assert (program, command) == ("ipu-core", "train")
    return overrides
