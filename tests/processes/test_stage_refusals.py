"""Graphs that cannot be spread over processes. Each process finds that out alone, so one will do."""

import types

import pytest
import torch
from helpers import Forward, options
from stage_settings import NEEDS_PIPELINING
from torch import nn

from ipu_core import backend, processes
from ipu_core.portable import poptorch
from ipu_core.runs.scores import TAKEN

pytestmark = NEEDS_PIPELINING


@pytest.fixture(autouse=True)
def first_of_two(monkeypatch):
    group = types.SimpleNamespace(rank=0, size=2, gather_json=lambda value: [value, value])
    monkeypatch.setattr(processes, "across_stages", lambda: group)


def assert_refused(cause, first, second, training=True, anchored=None):
    """`first` and `second` take the model and a value, each in its own stage."""

    def forward(self, x):
        poptorch.Block.start("0", 0)
        x = first(self, self.a(x))
        poptorch.Block.start("1", 1)
        return poptorch.identity_loss(second(self, self.b(x)), "sum")

    model, made = Forward(forward, a=nn.Linear(2, 2), b=nn.Linear(2, 2)), options(3, 3 if training else 1)
    model.register_buffer("total", torch.ones(2))
    model.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
    if anchored:
        made.anchorTensor("anchored", anchored)
    backend.spread_stages(made, 2, is_timed=False)
    executor = (poptorch.trainingModel if training else poptorch.inferenceModel)(model, made)
    with pytest.raises(poptorch.Error, match=f"ipu.stage_processes=2 cannot run {cause}"):
        executor.compile(torch.ones(9, 2))


def same(model, x):
    return x


def test_loops_and_branches():
    def loop(model, x):
        return poptorch.for_loop(2, torch.tanh, [x])[0]

    def branch(model, x):
        return poptorch.cond(x.sum() > 0, torch.tanh, [x], torch.sin, [x])[0]

    for stage in (loop, branch):
        assert_refused("for_loop or cond", same, stage, training=False)


def test_anchored_tensors():
    assert_refused("Options.anchorTensor", same, same, anchored="Gradient___a.weight")


def test_a_buffer_that_changes_after_an_earlier_process_has_used_it():
    def add(model, x):
        model.total.add_(x.detach().sum(0))
        return x

    assert_refused("a model that changes the buffer total after an earlier", lambda model, x: x + model.total, add)


def test_a_buffer_that_changes_in_the_backward_pass():
    def watch(model, x):
        total = model.total

        def add(gradient):
            total.add_(gradient.sum(0))

        x.register_hook(add)
        return x

    assert_refused("a backward pass that changes the buffer total", watch, same)


def test_a_weight_that_changes_in_the_forward_pass():
    def follow(model, x):
        model.frozen.lerp_(model.a.bias.detach(), 0.1)
        return x + model.frozen

    assert_refused("a forward pass that changes a weight in place", follow, same)


def test_no_score_can_take_the_name_of_a_count():
    assert set(processes.counts()) <= TAKEN


def test_open_mpis_processes_are_not_taken_for_replicas_in_a_rehearsal(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    model, shapes = Forward(lambda self, x: x * self.calls.add_(1)), []
    model.register_buffer("calls", torch.zeros(()))
    backend.profiling.rehearse_inference(model, lambda x: shapes.append(model(x).shape) or model(x), [torch.ones(3)])
    assert shapes == [(3,)]
