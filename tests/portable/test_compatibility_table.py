"""docs/compatibility.md against the code."""

import copy
import functools
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from helpers import batch, mlp

import ipu_core.portable.popdist.poptorch
from ipu_core.portable import popart, poptorch
from ipu_core.portable.horovod import torch as hvd

PAGE = (Path(__file__).parents[2] / "docs/compatibility.md").read_text()
MODULES = {"popart": popart, "popdist": ipu_core.portable.popdist, "hvd": hvd}


def rows(heading):
    lines = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0].splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")][1:]


def statuses():
    found = {}
    for names, status, _ in rows("Names"):
        owner = ""
        for name in re.findall(r"`([\w.]+)`", names):
            name = owner + name if name.startswith(".") else name
            assert found.setdefault(name, status) == status
            owner = name.rpartition(".")[0]
    return found


def named(status):
    return [name for name, each in statuses().items() if each == status]


def look_up(name, **instances):
    first, *others = name.split(".")
    roots = {**MODULES, **instances}
    return functools.reduce(getattr, others, roots[first] if first in roots else getattr(poptorch, first))


def test_every_public_name_is_listed_and_every_listed_name_is_there():
    public = {*poptorch.__all__, *(f"optim.{name}" for name in poptorch.optim.__all__)}
    for prefix, module in MODULES.items():
        defined = [
            name for name, value in vars(module).items() if callable(value) and value.__module__ == module.__name__
        ]
        public |= {f"{prefix}.{name}" for name in defined if not name.startswith("_")}
    options = poptorch.Options()
    parts = ("Training", "Precision", "Distributed", "TensorLocations", "Jit", "_Popart")
    classes = {f"Options.{part}": type(getattr(options, part)) for part in parts}
    classes.update({name: getattr(poptorch, name) for name in ("Options", "TensorLocationSettings", "PoplarExecutor")})
    for prefix, cls in classes.items():
        shared = () if prefix in ("Options", "PoplarExecutor") else dir(poptorch.options.Settings)
        public |= {f"{prefix}.{name}" for name in dir(cls) if not name.startswith("_") and name not in shared}
    assert public - set(statuses()) - {f"Options.{part}" for part in parts} == set()

    assert set(statuses().values()) == {"Emulated", "Recorded", "Refused", "Absent", "Not applicable"}
    for name, status in statuses().items():
        if status in ("Absent", "Not applicable"):
            with pytest.raises(AttributeError):
                look_up(name)
        else:
            assert look_up(name, Options=options) is not None


def test_every_row_has_a_test_that_exists_or_a_reason():
    sources = "".join(path.read_text() for path in Path(__file__).parents[1].glob("*/test_*.py"))
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - set(re.findall(r"^def (test_\w+)", sources, re.M)) == set()
    assert [names for names, status, last in rows("Names") if status == "Emulated" and "`test_" not in last] == []
    assert [rule for rule, last in rows("Rules") if not last.startswith(("`test_", "Not emulated"))] == []


def call(function, given):
    required = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    return function(*(given(each) for each in required if each.kind is not each.VAR_KEYWORD))


@pytest.mark.parametrize("name", named("Refused"))
def test_what_needs_hardware_says_so(name, tmp_path):
    executor = poptorch.inferenceModel(torch.nn.ReLU())
    executor(torch.ones(1))
    with pytest.raises((poptorch.Error, AssertionError), match="IPU hardware"):
        call(look_up(name, PoplarExecutor=executor), lambda _: str(tmp_path / "file"))


def test_recorded_options_are_kept_and_change_no_result():
    options, location = poptorch.Options(), poptorch.TensorLocationSettings()
    by_type = {
        "bool": True,
        "list[str]": ["text"],
        "int": 32,
        "str": "text",
        "dict[str, float]": {"IPU0": 0.3},
        "SyncPattern": poptorch.SyncPattern.SinglePipeline,
        "MeanReductionStrategy": poptorch.MeanReductionStrategy.Running,
        "TensorLocationSettings": location,
    }
    options.showCompilationProgressBar(False)
    setters = [name for name in named("Recorded") if "." in name]
    assert setters
    for name in setters:
        before = pickle.dumps((options, location))
        setter = look_up(name, Options=options, TensorLocationSettings=location)
        assert call(setter, lambda parameter: by_type[parameter.annotation.partition(" |")[0]]) is setter.__self__
        assert pickle.dumps((options, location)) != before, name

    model, data = mlp(), batch(4)
    executors = [poptorch.trainingModel(copy.deepcopy(model), each) for each in (options, None)]
    tuned, plain = ([executor(*data) for _ in range(2)] for executor in executors)
    torch.testing.assert_close(tuned, plain, atol=0, rtol=0)
