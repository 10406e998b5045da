"""Processes that cannot share a run are refused by name, with the counts that would work."""

import dataclasses
import itertools
import re
import types

import pytest
import torch
import yaml
from helpers import config_of

from ipu_core import backend, processes
from ipu_core.config import InputError, load_config
from ipu_core.config.compose import composing, resolved_values
from ipu_core.config.process_checks import process_problems
from ipu_core.config.resuming import changes_on_resume
from ipu_core.training import run
from ipu_core.workflows.evaluate import reopen_to_evaluate
from ipu_core.workflows.reopen import reopen_to_resume

SPREAD = ["ipu=pod16", "ipu.stage_processes=2"]


def values_of(*overrides):
    with composing(overrides) as composed:
        return resolved_values(composed)


@pytest.mark.parametrize(
    ("overrides", "launched", "message"),
    [
        ("ipu.stage_processes=3", 1, "cannot share ipu.stages=4 equally. Use ipu.stage_processes=1, 2 or 4, or ipu."),
        ("ipu.stage_processes=4", 2, "the run has 2. Use 4, 8 or 16 processes, or ipu.stage_processes=1 or 2."),
        ("", 3, "needs a multiple of 2 processes, but the run has 3. Use 2, 4 or 8 processes."),
        ("", 6, "3 groups of ipu.stage_processes=2 cannot share equally. Use ipu.replicas=6, or 2, 4 or 8 processes."),
        ("processes=3", 1, "needs a multiple of 2 processes, but the run has 3. Use 2, 4 or 8 processes."),
        ("ipu.stage_processes=1 processes=3", 1, "3 processes cannot share equally. Use ipu.replicas=6, or 1, 2 or 4 "),
        ("ipu.stage_processes=1 processes=2 device=ipu", 1, "processes=2 cannot work with device=ipu"),
        ("ipu.stage_processes=1 processes=2 distributed=horovod", 1, "cannot work with distributed=horovod"),
        ("model._target_=__main__.Net", 1, "new processes, which would not have model._target_=__main__.Net."),
        ("ipu.strict=true", 2, "ipu.stage_processes=2 cannot work with ipu.strict=true"),
        ("device=ipu", 2, "ipu.stage_processes=2 cannot work with device=ipu"),
        ("trainer=tensorflow", 2, "ipu.stage_processes=2 cannot work with trainer=tensorflow"),
        ("distributed=horovod", 2, "ipu.stage_processes=2 cannot work with distributed=horovod"),
    ],
)
def test_the_config_refuses(overrides, launched, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(values_of(*SPREAD, *overrides.split()), launched)


def test_just_the_counts_that_divide_are_accepted_and_named():
    pod = config_of("ipu=pod16").ipu
    for replicas, each in itertools.product((1, 4, 6), (1, 2, 4)):
        ipu = dataclasses.replace(pod, replicas=replicas, stage_processes=each)
        problems = {count: list(process_problems(ipu, count)) for count in range(1, 26)}
        working = [each * groups for groups in range(1, 7) if replicas % groups == 0]
        assert [count for count in problems if not problems[count]] == working
        for (problem,) in filter(None, problems.values()):
            named = re.search(r"(?:Use|, or) ((?:\d+(?:, | or )?)+) process", problem)[1]
            assert list(map(int, re.findall(r"\d+", named))) == working


@pytest.mark.lax
@pytest.mark.parametrize("obstacle", ["torch 2.12.1+cpu", "strict mode", "real IPUs", "Horovod"])
def test_the_machine_refuses_before_any_data_is_loaded(obstacle, monkeypatch):
    monkeypatch.setattr(torch, "__version__", obstacle[6:] if obstacle.startswith("torch") else "2.13.0a0+git")
    monkeypatch.setattr(run, "build_data", lambda config: pytest.fail("The data was loaded."))
    if obstacle == "strict mode":
        monkeypatch.setenv("IPU_CORE_STRICT", "1")
    elif obstacle == "real IPUs":
        monkeypatch.setattr(backend, "_obstacle_to_ipu", lambda: None)
    elif obstacle == "Horovod":
        monkeypatch.setattr(processes, "current", lambda: types.SimpleNamespace(size=2, library="horovod"))
        monkeypatch.setattr(backend, "_gpu_name", lambda: None)
    values = values_of(*SPREAD)
    with pytest.raises(InputError) as refusal:
        run.prepare(load_config(values), values, ())
    (problem,) = refusal.value.problems
    assert problem.startswith("ipu.stage_processes=2 ") and obstacle in problem


def test_a_resume_may_change_the_count_and_an_evaluation_has_one_process(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(values_of(*SPREAD)))
    resumed = reopen_to_resume(tmp_path, ["ipu.stage_processes=4"], trust_code=False)
    assert changes_on_resume(resumed.original, resumed.config) == {"ipu.stage_processes": [2, 4]}
    assert reopen_to_evaluate(tmp_path, ["trainer=tensorflow"], trust_code=False).config.ipu.stage_processes == 1


def test_a_config_from_before_the_key_has_one_process():
    values = values_of("ipu=pod16")
    del values["ipu"]["stage_processes"]
    assert load_config(values) == config_of("ipu=pod16")
