"""Strict mode refuses what Graphcore's PopTorch refuses, and without it each kind of breach warns once."""

import numpy as np
import pytest
import torch
from helpers import Forward, options
from torch import nn
from torch.nn import functional as F

from ipu_core import processes
from ipu_core.portable import poptorch, strict
from ipu_core.portable.poptorch._strict import operations

ON_HOST = torch.ones(4, 4)


def run(function, **children):
    return poptorch.inferenceModel(Forward(function, **children))(torch.randn(2, 4, 4))


def with_buffers(**buffers):
    module = nn.Module()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


def filled_with(x):
    made = torch.zeros(2, 4, 4)
    made[:1].copy_(x[:1])
    return made


def children():
    norm = nn.BatchNorm1d(4)
    return dict(
        linear=nn.Linear(4, 4),
        deep=nn.LSTM(4, 4, num_layers=2),
        lstm=nn.LSTM(4, 4),
        attention=nn.MultiheadAttention(4, 2),
        layer=nn.TransformerEncoderLayer(4, 2, 8),
        norm=norm,
        held=with_buffers(floats=torch.ones(4, 4), flags=torch.ones(4, 4).bool(), count=torch.tensor(0)),
    )


# Each program, and what the error names.
REFUSED = {
    "tril of an activation": (lambda m, x: x.tril(), "aten::tril"),
    "tril in place": (lambda m, x: (x + 1).tril_(), "aten::tril_"),
    "tril of a float buffer": (lambda m, x: x * m.held.floats.tril(), "aten::tril"),
    "tril of random values": (lambda m, x: x * torch.rand(4, 4).tril(), "aten::tril"),
    "tril of a constant that was written to": (lambda m, x: filled_with(x).tril(), "aten::tril"),
    "an operation inside a composite": (lambda m, x: F.huber_loss(x, x + 1), "aten::huber_loss"),
    "a handler that only fails": (lambda m, x: F.interpolate(x, 8, mode="linear"), "aten::upsample_linear1d"),
    "two recurrent layers": (lambda m, x: m.deep(x)[0], "lstm with several layers"),
    "an uneven adaptive pool": (lambda m, x: F.adaptive_avg_pool2d(x, 3), r"from \(4, 4\) to \(3, 3\)"),
    "half into Linear, 2-D": (lambda m, x: m.linear(x[0].half()), "same dtype"),
    "half into Linear, 3-D": (lambda m, x: m.linear(x.half()), "same dtype"),
    "half into attention": (lambda m, x: m.attention(*[x.half()] * 3)[0], "same dtype"),
    "a global tensor": (lambda m, x: x * ON_HOST, "Expected an IPU tensor"),
    "a result of one": (lambda m, x: x * (ON_HOST + 1).t(), "Expected an IPU tensor"),
    "a factory that stays on the CPU": (lambda m, x: x @ torch.eye(4), "Expected an IPU tensor"),
    "an array": (lambda m, x: x * torch.from_numpy(np.ones(4, np.float32)), "Expected an IPU tensor"),
    "cpu()": (lambda m, x: x.cpu() + 1, "Illegal move to CPU"),
    "to cpu": (lambda m, x: x.to("cpu") + 1, "Illegal move to CPU"),
}
ACCEPTED = {
    "tril of constants": lambda m, x: x * torch.ones(4, 4).tril() * torch.ones_like(x).tril() * x.new_ones(4, 4).tril(),
    "tril of a boolean buffer": lambda m, x: x * m.held.flags.tril(),
    "a constant cast like an activation": lambda m, x: x * torch.ones(4, 4).type_as(x).expand_as(x).tril(),
    "causal attention": lambda m, x: F.scaled_dot_product_attention(x, x, x, is_causal=True, dropout_p=0.1),
    "torch's layers": lambda m, x: m.layer(m.norm(m.lstm(x)[0])),
    "composites": lambda m, x: F.dropout(x).diagonal(0, 1, 2).isinf() + F.adaptive_avg_pool2d(x, 2).flatten(1),
    "losses": lambda m, x: (
        F.kl_div(x, x.abs(), reduction="sum") + F.cross_entropy(x[0], x[1].argmax(1), label_smoothing=0.1)
    ),
    "moved tensors": lambda m, x: x * ON_HOST.to(x.device) * ON_HOST.to("ipu") * ON_HOST.to(x) * ON_HOST.type_as(x),
    "a factory with a device": lambda m, x: x @ torch.eye(4, device=x.device),
    "a copy from the host": lambda m, x: x + torch.empty_like(x[0]).copy_(ON_HOST),
    "cast weights": lambda m, x: F.linear(x.half(), m.linear.weight.half(), m.linear.bias.half()),
    "half into Linear, 4-D": lambda m, x: m.linear(x[None].half()),
    "half into a norm": lambda m, x: m.norm(x.half()),
}


@pytest.mark.parametrize("name", REFUSED)
def test_strict_mode_names_the_cause_and_the_users_line(name):
    function, cause = REFUSED[name]
    with pytest.raises(poptorch.Error, match=rf"{cause}.*, at {__file__}:{function.__code__.co_firstlineno}\."):
        run(function, **children())


@pytest.mark.parametrize("name", ACCEPTED)
def test_what_the_sdk_accepts_raises_no_alarm(name):
    assert run(ACCEPTED[name], **children()).isfinite().all()


@pytest.mark.lax
def test_without_strict_mode_the_program_runs_and_each_kind_warns_once(caplog):
    x = torch.randn(4, 4)
    for _ in range(2):
        model = poptorch.inferenceModel(Forward(lambda m, x: (x * ON_HOST * ON_HOST).tril().tril()))
        assert torch.equal(model(x), x.tril())
    assert [each.getMessage().count("would fail on Graphcore's SDK") for each in caplog.records] == [1, 1]
    assert "aten::tril" in caplog.text and "Expected an IPU tensor" in caplog.text


def test_buffers_that_the_sdk_cannot_keep_are_refused():
    with pytest.raises(poptorch.Error, match=r"changes held.count.*as a constant"):
        run(lambda m, x: x + m.held.count.add_(1), **children())
    norm = nn.BatchNorm1d(4)
    with pytest.raises(poptorch.Error, match=r"first.running_mean is also second.running_mean"):
        run(lambda m, x: m.first(x), first=norm, second=norm)


@pytest.mark.skipif(not torch.__version__.startswith("2.0."), reason="asks torch 2.0 itself")
def test_the_operations_listed_as_decomposed_have_a_kernel_for_any_device():
    keys = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
    for name in operations._DECOMPOSED.split():
        packet = getattr(torch.ops.aten, name)
        overloads = [getattr(packet, each) for each in packet.overloads()]
        known = [each.name() for each in overloads if torch._C._dispatch_has_kernel(each.name())]
        assert any(torch._C._dispatch_has_kernel_for_dispatch_key(each, key) for each in known for key in keys), name


def test_a_mistyped_variable_is_not_taken_for_off(monkeypatch):
    monkeypatch.setenv("IPU_CORE_STRICT", "yes please")
    with pytest.raises(ValueError, match="IPU_CORE_STRICT must be 1 or 0"):
        strict.is_on()


@pytest.mark.parametrize("register", [poptorch.registerPreCompileHook, poptorch.registerPostCompileHook])
def test_a_tensor_that_a_hook_makes_is_on_the_ipu(register):
    with register(lambda: torch.zeros(1).cpu()), pytest.raises(poptorch.Error, match="Illegal move to CPU"):
        run(lambda m, x: x + 1)
    with register(lambda: torch.zeros(1, device="cpu").cpu()):
        assert run(lambda m, x: x * 0).sum() == 0


def test_the_hook_after_compiling_comes_as_tracing_ends_or_fails():
    model, seen = poptorch.inferenceModel(nn.Linear(4, 4)), []
    with poptorch.registerPostCompileHook(lambda: seen.append(model.isCompiled())):
        with pytest.raises(RuntimeError):
            model(torch.ones(1, 3))
        model(torch.ones(1, 4))
    assert seen == [False, False]


def test_waiting_for_other_processes_in_a_hook_is_a_deadlock_with_an_executable_cache(tmp_path, monkeypatch):
    group = processes.current()
    monkeypatch.setattr(processes, "current", lambda: group)
    settings = options().enableExecutableCaching(str(tmp_path))
    settings.Distributed.configureProcessId(0, 2)
    with poptorch.registerPostCompileHook(lambda: processes.current().sum_([])):
        with pytest.raises(poptorch.Error, match="deadlock"):
            poptorch.inferenceModel(nn.Identity(), settings)(torch.ones(1))
        assert poptorch.inferenceModel(nn.Identity())(torch.ones(1)) == 1


def test_an_asynchronous_loader_needs_flat_batches_and_a_dataset_that_pickles():
    def first_batch(samples, **settings):
        loader = poptorch.DataLoader(options(), samples, mode=poptorch.DataLoaderMode.Async, **settings)
        try:
            return next(iter(loader))
        finally:
            loader.terminate()

    with pytest.raises(poptorch.Error, match="flat container of tensors, but one holds a dict"):
        first_batch([({"x": 1.0}, 2)])
    with pytest.raises(poptorch.Error, match=r"pickles its dataset.*lambda"):
        first_batch([1.0], collate_fn=lambda rows: torch.tensor(rows))
    forked = {"sharing_strategy": poptorch.SharingStrategy.Fork}
    assert first_batch([1.0], collate_fn=lambda rows: torch.tensor(rows), async_options=forked) == 1


def test_rng_state_carries_a_models_draws_over_to_another():
    def noisy(seed):
        return poptorch.inferenceModel(nn.Dropout(), options(replicas=2).randomSeed(seed))

    first, second, x = noisy(1), noisy(2), torch.ones(2, 64)
    first(x)
    second.compile(x)
    second.rng_state = first.rng_state
    assert torch.equal(first(x), second(x))
    with pytest.raises(poptorch.Error, match="but it was given 1"):
        second.rng_state = [3]
