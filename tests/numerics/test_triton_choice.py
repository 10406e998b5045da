"""What stands in for the Triton kernel, and what it is checked against. These need neither Triton nor a GPU."""

import importlib.util
import sys
import types

import pytest
import torch

from ipu_core.formats import FLOAT16, FORMATS
from ipu_core.numerics import Keys, Tally, quantize, round_, round_scaled, triton_choice, use_path


@pytest.fixture
def cpu_as_a_gpu(monkeypatch):
    def forget():
        for cached in (triton_choice.triton_rounder, triton_choice._is_usable, triton_choice._say_once):
            cached.cache_clear()

    forget()
    monkeypatch.setattr(triton_choice, "DEVICE_TYPE", "cpu")
    monkeypatch.delenv("IPU_CORE_TRITON", raising=False)
    with use_path("torch"):
        yield
    forget()


def assert_it_still_rounds():
    assert round_(torch.tensor([1e9]), FLOAT16).item() == 65504
    assert quantize(torch.tensor([6.0, 2.4]), "mxfp4").tolist() == [6, 2]


@pytest.mark.parametrize(
    ("triton", "cause"),
    [(None, "cannot be imported"), (types.SimpleNamespace(__version__="2.10.0+git1"), "needs 3.7 or later")],
)
def test_without_a_usable_triton_there_is_one_notice(cpu_as_a_gpu, triton, cause, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", triton)
    assert_it_still_rounds()
    assert caplog.text.count("The Triton kernel is unavailable") == 1 and cause in caplog.text


def test_only_cuda_asks_for_the_kernel(monkeypatch):
    asked = []
    monkeypatch.setattr(triton_choice, "_is_usable", asked.append)
    for kind in ("cpu", "cuda", "meta"):
        triton_choice.triton_rounder.__wrapped__(torch.device(kind), FLOAT16, "none", False)
    assert asked == [torch.device("cuda")]


def test_the_kernel_can_be_turned_off(cpu_as_a_gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.10.0"))
    monkeypatch.setenv("IPU_CORE_TRITON", "0")
    assert_it_still_rounds()
    assert not caplog.text


@pytest.mark.parametrize(
    ("hip", "capability", "starts", "cause"),
    [
        (None, (9, 0), True, None),
        ("6.2", (9, 4), True, "ROCm"),
        (None, (7, 5), True, "7.5"),
        (None, (8, 0), False, "gcc"),
    ],
)
def test_a_gpu_that_triton_cannot_serve_is_named(hip, capability, starts, cause, monkeypatch):
    def get_current_target():
        if not starts:
            raise RuntimeError("no gcc")

    made = types.SimpleNamespace
    runtime = made(driver=made(active=made(get_current_target=get_current_target)))
    monkeypatch.setitem(sys.modules, "triton", made(__version__="3.10.0", runtime=runtime))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    obstacle = triton_choice._obstacle(torch.device("cuda", 0))
    assert cause in obstacle if cause else obstacle is None


def test_the_kernels_module_imports_without_triton(monkeypatch):
    for name in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, name, None)
    spec = importlib.util.find_spec("ipu_core.numerics.triton_kernel")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert isinstance(module.round_tiles, types.FunctionType)


@pytest.mark.parametrize("flush_denormals", [False, True])
@pytest.mark.parametrize("stochastic", [False, True])
def test_the_cpp_passes_the_check_of_the_first_use(stochastic, flush_denormals, monkeypatch):
    """So a GPU that has the C++'s bits and counts is not stopped, whatever the CPU has been told to flush."""
    from ipu_core.numerics import triton_check, triton_rounding

    def with_cpp(x, result, format, rule, keys, site, tally, slices, amax):
        torch.set_flush_denormal(False)
        result.copy_(round_scaled(x, format, -1, rule, keys, site, tally, slices, amax))
        tallies.append(tally)

    tallies = []
    monkeypatch.setattr(triton_rounding, "round_into", with_cpp)
    for format in FORMATS.values():
        for rule in [format.scale_rule or "none", *["power_of_two", "exact"] * format.takes_tensor_scale]:
            torch.set_flush_denormal(flush_denormals)
            try:
                triton_check.check(torch.device("cpu"), format, rule, stochastic)
            finally:
                torch.set_flush_denormal(False)
            assert tallies[-1].saturated and (tallies[-1].flushed or format.name == "float32")


def test_torch_operations_take_an_amax_of_zero_as_the_cpp_does():
    def rounded():
        tally, x = Tally(), torch.tensor([0.3, 1e3])
        result = round_scaled(x, FORMATS["float8_e4m3fn"], -1, "power_of_two", Keys([1]), tally=tally, amax=0.0)
        return result.tolist(), tally.saturated

    with use_path("torch"):
        with_torch = rounded()
    assert with_torch == rounded() and (with_torch[0][1], with_torch[1]) == (448, 1)
