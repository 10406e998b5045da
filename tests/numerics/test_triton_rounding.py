"""The Triton kernel against the C++ kernels: in Triton's interpreter (`make test-triton`), and on a GPU (`-m cuda`)."""

import copy
import os

import numpy as np
import pytest
import torch
from helpers import WithLoss, config_of, options
from kernel_fixtures import in_random_layout
from torch import nn
from triton_fixtures import (
    ONE_OF_EACH_RULE,
    Kernel,
    assert_same_bits,
    compare_copies,
    compare_on_hard_slices,
    hard_values,
    random_keys,
)

from ipu_core.assembly import precision
from ipu_core.formats import FLOAT16, FORMATS, format_named
from ipu_core.numerics import Keys, Tally, fold, quantize, round_, round_scaled
from ipu_core.portable import poptorch

NAMES = [*FORMATS, "e2m1", "e3m4", "e6m1", "e6m9", "e7m2", "e8m1", "e8m22", "e2m23", "e5m22", "e7m23"]
SCALED = [(name, rule) for name in NAMES if format_named(name).takes_tensor_scale for rule in ("power_of_two", "exact")]
CASES = [*((name, "none") for name in NAMES), *SCALED]
interpreted = pytest.mark.parametrize("kernel", [pytest.param("cpu", marks=pytest.mark.triton)], indirect=True)
on_a_gpu = pytest.mark.parametrize("kernel", [pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.cuda)])
def kernel(request):
    assert (os.environ.get("TRITON_INTERPRET") == "1") == (request.param == "cpu"), "Only the CPU is interpreted."
    return Kernel(request.param)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("name", "scaling"), CASES)
def test_every_format_has_the_bits_and_counts_of_the_cpp(kernel, name, scaling, stochastic):
    rng, format = np.random.default_rng([CASES.index((name, scaling)), stochastic]), format_named(name)
    tally = compare_on_hard_slices(kernel, rng, format, scaling, stochastic)
    assert tally.saturated > 2 and tally.large > 4 and (tally.flushed > 3 or name == "float32")


@pytest.mark.parametrize("seed", range(60))
def test_copies_in_any_layout_along_any_axis(kernel, seed):
    rng = np.random.default_rng(seed)
    name, scaling = ONE_OF_EACH_RULE[seed % len(ONE_OF_EACH_RULE)]
    format, shape = format_named(name), rng.choice([1, 2, 3, 5], rng.integers(1, 5)).tolist()
    axis = int(rng.integers(len(shape)))
    shape[axis] = int(rng.choice([1, 15, 16, 33, 64, 70]))
    slices = shape[0] if axis and rng.random() < 0.5 else 1
    view, buffer = in_random_layout(rng, hard_values(rng, format, shape))
    if seed % 7 == 0:
        view = view[..., :1].expand(shape)
    keys, site = random_keys(rng, slices) if rng.random() < 0.7 else None, int(rng.integers(2**40))
    compare_copies(kernel, view, buffer, format, axis=axis, scaling=scaling, keys=keys, site=site, slices=slices)


@pytest.mark.parametrize("seed", range(40))
def test_in_place_in_any_layout_and_nothing_between_the_elements_changes(kernel, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 4], seed % 7).tolist()
    if seed % 7 in (1, 2):
        shape[-1] = int(rng.choice([1023, 1024, 1025]))
    view, buffer = in_random_layout(rng, hard_values(rng, FLOAT16, shape))
    keys = random_keys(rng, shape[0] if len(shape) > 1 and rng.random() < 0.5 else 1) if seed % 4 else None
    site = [0, 1, -1, 2**31, 2**63 + 16][seed % 5]
    (x, memory), ours, theirs = kernel.twin(view, buffer), Tally(), Tally()
    version = x._version
    assert kernel.run(lambda: round_(x, FLOAT16, keys, site, ours)) is x
    round_(view, FLOAT16, keys, site, theirs)
    assert_same_bits(memory, buffer)
    assert (repr(ours), x._version) == (repr(theirs), version)


@pytest.mark.parametrize("amax", [0.0, 1e-40, 0.7, 3e38, float("nan")])
@pytest.mark.parametrize(("name", "scaling"), ONE_OF_EACH_RULE[2:])
def test_a_scale_follows_a_given_amax(kernel, name, scaling, amax):
    x = torch.from_numpy(hard_values(np.random.default_rng(0), format_named(name), (2, 3, 40)))
    compare_copies(kernel, x, x, format_named(name), scaling=scaling, slices=2, amax=amax)


def test_a_tally_adds_up_over_calls_and_paths_and_is_read_only_when_asked(kernel, monkeypatch):
    x, tally = torch.tensor([1e9, 1e-9, 1e4, torch.nan, 1.0]), Tally()

    def round_once():
        kernel.run(lambda: round_(x.to(kernel.device, copy=True), FLOAT16, tally=tally))

    round_once()
    assert repr(tally) == "Tally(seen=5, saturated=1, flushed=1, large=2, nan=1)"
    with monkeypatch.context() as patch:
        patch.setattr(Tally, "_settled", None)
        round_once()
        tally.add_masks(*torch.ones(4, 1, dtype=torch.bool, device=kernel.device))
        round_once()
        round_(x.clone(), FLOAT16, tally=tally)
    assert repr(copy.copy(tally)) == "Tally(seen=21, saturated=5, flushed=5, large=9, nan=5)"
    round_once()
    tally.reset()
    assert repr(tally) == repr(Tally())


def test_what_the_entry_points_take_and_refuse(kernel):
    x = torch.randn(3, 8, requires_grad=True)
    there = x.to(kernel.device)
    for pick in (lambda x: x[:, ::2], lambda x: x[0, 0], lambda x: x[:0], lambda x: x.double()):
        for name in ("float16", "nvfp4"):
            result = kernel.run(lambda: quantize(pick(there), name, stochastic=True, seed=-3))  # noqa: B023
            assert_same_bits(result, quantize(pick(x), name, stochastic=True, seed=-3))
            assert not result.requires_grad and result.device == there.device
    assert kernel.run(lambda: round_(there[:0], FLOAT16)).shape == (0, 8)
    with pytest.raises(ValueError, match="share memory"):
        kernel.run(lambda: round_(there[:1].expand(3, 8), FLOAT16))
    with pytest.raises(ValueError, match="2 keys need"):
        kernel.run(lambda: round_(there, FLOAT16, Keys([1, 2])))
    with pytest.raises(ValueError, match="Unknown scaling"):
        kernel.run(lambda: round_scaled(there, FORMATS["float8_e5m2"], scaling="measure"))


def trained(model, x, y, *overrides):
    settings, model = config_of(*overrides).precision, copy.deepcopy(model)
    precision.apply(model.net, settings, has_cast_inputs=True, casts_layers=False, marked=False)
    made = options(accumulation=2).randomSeed(1)
    precision.set_options(made, settings, training=True)
    executor = poptorch.trainingModel(model, made, poptorch.optim.SGD(model.parameters(), lr=0.5))
    executor(x, y)
    executor.copyWeightsToHost()
    return {name: each.float() for name, each in model.state_dict().items()}, executor._runtime_state()


@interpreted
@pytest.mark.lax
@pytest.mark.parametrize(
    ("preset", "rules"),
    [
        ("fp16_sr", {"none"}),
        ("fp8", {"none", "measure", "power_of_two"}),
        ("nvfp4", {"none", "measure", "nvfp4"}),
    ],
)
def test_a_training_step_gives_the_weights_of_the_cpp(kernel, preset, rules):
    """Not on a GPU, whose products sum in another order."""
    model = WithLoss(nn.Sequential(nn.Linear(20, 6), nn.Tanh(), nn.Linear(6, 3)))
    arguments = model, torch.randn(8, 20).half(), torch.randint(3, (8,))
    overrides = f"precision={preset}", "precision.stochastic_rounding=true"
    expected, expected_state = trained(*arguments, *overrides)
    weights, state = kernel.run(lambda: trained(*arguments, *overrides))
    for name, before in model.state_dict().items():
        assert_same_bits(weights[name], expected[name])
        assert (weights[name] - before).abs().max() > 1e-3
    assert state["fused_micro_batches"] == expected_state["fused_micro_batches"] == 2
    assert set(kernel.launches) == rules and kernel.launches["none"] > 10


@pytest.mark.parametrize("fault", ["value", "sign of zero", "count", "crash"])
def test_the_first_use_stops_at_a_kernel_that_differs(kernel, fault, monkeypatch):
    from ipu_core.numerics import triton_rounding

    def faulty(x, result, format, rule, keys, site, tally, *rest, sound=triton_rounding.round_into):
        sound(x, result, format, rule, keys, site, tally, *rest)
        if fault == "value":
            result.view(torch.int32)[1, 10, 69] ^= 1
        elif fault == "sign of zero":
            result += 0.0
        elif fault == "count":
            tally.flushed += 1
        else:
            raise OSError("ptxas is missing")

    kernel.forget_checks()
    monkeypatch.setattr(triton_rounding, "round_into", faulty)
    x = torch.full((3,), 0.1, device=kernel.device)
    said = {"value": "1 of .* differ", "sign of zero": "0.0 instead of -0.0", "count": "counted", "crash": "ptxas"}
    for _ in range(2):  # Whoever catches the error does not get the kernel the next time.
        with pytest.raises(RuntimeError, match=f"(?s)float16.*{said[fault]}.*IPU_CORE_TRITON=0"):
            kernel.run(lambda: round_(x, FLOAT16))
    assert (x == 0.1).all()


def test_the_check_runs_once_and_leaves_the_random_state_alone(kernel):
    kernel.forget_checks()
    x, state = torch.ones(3, device=kernel.device), torch.get_rng_state()
    for _ in range(3):
        kernel.run(lambda: round_(x, FLOAT16, Keys([1])))
    assert kernel.launches == {"none": 4} and torch.equal(torch.get_rng_state(), state)


@on_a_gpu
@pytest.mark.parametrize(("name", "scaling"), ONE_OF_EACH_RULE)
def test_a_large_tensor_on_a_gpu_without_a_wait(kernel, name, scaling):
    format, rng = format_named(name), np.random.default_rng(0)
    x = torch.from_numpy(hard_values(rng, format, (3, 1000, 1100))).mT
    there, ours, theirs = x.cuda(), Tally(), Tally()
    kernel.run(lambda: round_scaled(there[0, :1], format, -1, scaling, Keys([0])))  # The first use waits for its check.
    keys = Keys([fold(2, number) for number in range(3)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = kernel.run(lambda: round_scaled(there, format, -1, scaling, keys, 9, ours, 3))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(result, round_scaled(x, format, -1, scaling, keys, 9, theirs, 3))
    assert repr(ours) == repr(theirs)


@on_a_gpu
def test_offsets_beyond_32_bits_on_a_gpu(kernel):
    if torch.cuda.mem_get_info()[0] < 9 * 2**30:
        pytest.skip("needs 9 GiB of the GPU's memory")
    x = torch.randn(3, 50)
    there = torch.empty_strided((3, 50), (2**30 + 1, 1), device="cuda").copy_(x)
    for keys in (Keys([1]), Keys([1, 2, 3])):
        kernel.run(lambda: round_(there.copy_(x), FLOAT16, keys))  # noqa: B023
        assert_same_bits(there, round_(x.clone(), FLOAT16, keys))
