"""The Triton kernel as it is compiled for sm_90, with no GPU: its instructions, and their results in `ptx_machine`."""

import collections
import mmap
import types

import numpy as np
import pytest
import torch
from kernel_fixtures import in_random_layout
from ptx_machine import Machine, instructions
from triton_fixtures import ONE_OF_EACH_RULE, Kernel, assert_same_bits, compare_copies, compare_on_hard_slices

from ipu_core.formats import FLOAT16, FORMATS, format_named
from ipu_core.numerics import Keys, round_, scaled

pytestmark = pytest.mark.triton
EXACT = {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "div.rn.f32", "cvt.rzi.s32.f32"}


class CompiledKernel(Kernel):
    """Triton's own launcher chooses the specialisation and calls `triton.compile`, as it would for an H100."""

    def __init__(self):
        super().__init__("cpu")
        self.compiled = {}

    def launch(self, grid, *arguments, **options):
        compiled = self.function.run(*arguments, grid=grid, warmup=True, **options)
        self.compiled[compiled.hash] = (arguments[-3], arguments[4] is not None), compiled
        kinds = compiled.src.signature.values()
        Machine(compiled, *grid, [each for each, kind in zip(arguments, kinds) if kind != "constexpr"]).run()


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    import triton
    from triton.backends.compiler import GPUTarget

    assert not triton.knobs.runtime.interpret, "These tests need Triton's compiler."
    driver = types.SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setattr(triton.runtime.driver, "_active", driver)
        yield CompiledKernel()


@pytest.fixture(scope="module")
def specialisations(kernel):
    for name, scaling in ONE_OF_EACH_RULE:
        for keys in (None, Keys([0])):
            compare_copies(kernel, *[torch.ones(2)] * 2, format_named(name), scaling=scaling, keys=keys)
    return dict(kernel.compiled.values())


def opcodes(compiled):
    return collections.Counter(opcode for _, opcode, _ in instructions(compiled.asm["ptx"])[0])


def test_every_specialisation_builds_for_sm_90(specialisations):
    rounding = {(rule, stochastic) for rule in ("none", *scaled._RULES) for stochastic in (False, True)}
    assert set(specialisations) == {*rounding, ("measure", False)}
    for compiled in specialisations.values():
        assert ".target sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"].startswith(b"\x7fELF")


def test_float_arithmetic_is_ieee_and_never_fused(specialisations):
    """So there is no approximate division, `.ftz`, `fma`, or float `max`. ptxas may not fuse what says `.rn`."""
    for case, compiled in specialisations.items():
        on_floats = {opcode for opcode in opcodes(compiled) if {"f16", "f32", "f64", "f32x2"} & {*opcode.split(".")}}
        assert on_floats <= EXACT, case
        assert ("div.rn.f32" in on_floats) == (case[0] in ("exact", "nvfp4")), case


def test_each_value_is_loaded_once(specialisations):
    """Otherwise, in place, one thread could load what another has already rounded."""
    from ipu_core.numerics.triton_rounding import TILE

    for (rule, _), compiled in specialisations.items():
        found, per_thread = opcodes(compiled), TILE // (32 * compiled.metadata.num_warps)
        assert found["ld.global.b32"] == per_thread + (rule in scaled._RULES)  # The other is the slice's amax.
        assert found["st.global.b32"] == per_thread * (rule != "measure")


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(("name", "scaling"), [*ONE_OF_EACH_RULE, ("bfloat16", "none"), ("e2m23", "none")])
def test_the_ptx_has_the_bits_and_counts_of_the_cpp(kernel, name, scaling, stochastic):
    tally = compare_on_hard_slices(kernel, np.random.default_rng(1), format_named(name), scaling, stochastic)
    assert tally.saturated > 2 and tally.flushed > 3


def test_no_size_stride_alignment_format_key_or_site_compiles_again(kernel, specialisations):
    rng = np.random.default_rng(0)
    for number, site in enumerate([0, 1, 16, 2**31, 2**32, 2**63, -1]):
        shape = [(), (1,), (16,), (16, 32), (2, 1, 17), (2, 3, 2, 2, 3, 2), (1025,)][number]
        view, buffer = in_random_layout(rng, rng.standard_normal(shape, np.float32))
        for name in ("float16", "e8m22", "mxfp4"):
            compare_copies(kernel, view, buffer, format_named(name), keys=Keys([site % 2**64]), site=site)
    x = torch.randn(9)
    compare_copies(kernel, x[1:], x, FLOAT16)
    assert len(kernel.compiled) == len(specialisations)


@pytest.mark.parametrize("slices", [1, 5])
def test_offsets_beyond_32_bits(kernel, slices, tmp_path):
    x, keys, stride = torch.randn(5, 50), Keys(range(slices)), 2**30 + 1
    with open(tmp_path / "sparse", "w+b") as file:  # Only the pages that are touched take up room.
        file.truncate(4 * 5 * stride)
        memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
    (tmp_path / "sparse").unlink()
    spread = memory.as_strided(x.shape, (stride, 1)).copy_(x)
    kernel.run(lambda: round_(spread, FLOAT16, keys))
    assert_same_bits(spread, round_(x, FLOAT16, keys))


@pytest.mark.parametrize("name", ["float16", "mxfp4"])
def test_the_random_stream_repeats_after_32_bits_of_index(kernel, name, monkeypatch):
    """No such tensor fits here, so each step of the walk is made 2**32 elements longer."""

    def far_apart(*layout, walk_of=kernel.module.walk_of):
        walk = walk_of(*layout)
        return walk._replace(axes=tuple(axis._replace(step=axis.step + 2**32) for axis in walk.axes))

    monkeypatch.setattr(kernel.module, "walk_of", far_apart)
    monkeypatch.setattr(kernel.module, "_walk_on", kernel.module._walk_on.__wrapped__)
    x = torch.randn(70, 5)
    compare_copies(kernel, x.T, x, FORMATS[name], keys=Keys([3]))
