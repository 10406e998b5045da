"""Formats beyond float16, `precision.products` and `precision.layers`, from the config down to a compiled model."""

import copy
import json

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Forward, Run, config_of, options, resume
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from ipu_core.assembly import precision
from ipu_core.cli import main
from ipu_core.config import InputError
from ipu_core.formats import layer_formats
from ipu_core.numerics import quantize
from ipu_core.portable import poptorch

lax = pytest.mark.lax
SHORT = [*TINY_DATA, *TINY_VIT, "epochs=1", "ipu.micro_batch=8", "ipu.gradient_accumulation=4"]


def products(name):
    return [f"precision.products.{role}={name}" for role in ("activations", "weights", "gradients")]


def compiled_pass(layer, x, gradient, *overrides, micro_batches=1):
    """The layer's output, and the gradients of its input and of each of its parameters, by micro batch."""
    settings = config_of(*overrides).precision
    model = Forward(lambda self, x: self.layer(x + self.shift.to(x.dtype)), layer=copy.deepcopy(layer))
    model.shift = nn.Parameter(torch.zeros(len(x) // micro_batches, *x.shape[1:]))
    precision.apply(model, settings, has_cast_inputs=True, casts_layers=False, marked=False)
    dtype = torch.float32 if settings.layers or settings.compute == "float32" else torch.half

    def with_loss(self, x, gradient):
        output = self.model(x.to(dtype))
        return output, poptorch.identity_loss((output.float() * gradient).sum(), "none")

    made, wrapped = options(accumulation=micro_batches), Forward(with_loss, model=model)
    precision.set_options(made, settings, training=True)
    names = [name for name, _ in wrapped.named_parameters()]
    for name in names:
        made.anchorTensor(name, f"Gradient___{name}")
    executor = poptorch.trainingModel(wrapped, made, poptorch.optim.SGD(wrapped.parameters(), lr=0))
    output, _ = executor(x, gradient)
    assert executor._runtime_state()["fused_micro_batches"] == micro_batches
    return [output, *map(executor.getAnchoredTensor, names)]


def eager_pass(layer, x, gradient):
    x = x.clone().requires_grad_()
    output = layer(x)
    return [output, *torch.autograd.grad(output, [x, *layer.parameters()], gradient)]


def assert_all_close(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert (ours - theirs).abs().max() <= 3e-6 * theirs.abs().max()


def torchao_linear(name, linear):
    if name in ("fp8", "fp8_ocp"):
        float8 = pytest.importorskip("torchao.float8")
        kinds = [getattr(torch, f"float8_{each}") for each in ("e4m3fnuz", "e5m2fnuz", "e4m3fn", "e5m2")]
        forward, backward = (
            float8.CastConfig(target_dtype=each) for each in (kinds[:2] if name == "fp8" else kinds[2:])
        )
        casts = dict(cast_config_input=forward, cast_config_weight=forward, cast_config_grad_output=backward)
        config = float8.Float8LinearConfig(emulate=True, round_scales_to_power_of_2=name == "fp8", **casts)
        return float8.convert_to_float8_training(copy.deepcopy(linear), config=config)
    mx = pytest.importorskip("torchao.prototype.moe_training.mxfp8_linear")
    element = torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2
    kernels = mx.KernelPreference.EMULATED, mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
    settings = (element, element, element, 32, *kernels, mx.ScaleCalculationMode.FLOOR, False)
    return Forward(lambda self, x: mx.mx_mm.apply(x, self.linear.weight, *settings) + self.linear.bias, linear=linear)


@lax
@pytest.mark.parametrize("name", ["fp8", "fp8_ocp", "mxfp8", "mxfp4"])
def test_a_linear_equals_torchaos_in_all_three_products(name):
    linear, x, gradient = nn.Linear(96, 64), torch.randn(4, 32, 96), torch.randn(4, 32, 64) * 1e-3
    x[2:] *= 37  # Fused micro batches must not share a scale.
    theirs = [eager_pass(torchao_linear(name, linear), *each) for each in zip(x.chunk(2), gradient.chunk(2))]
    overrides = [f"precision={name}", "precision.compute=float32"]
    assert_all_close(compiled_pass(linear, x[:2], gradient[:2], *overrides), theirs[0])
    fused = compiled_pass(linear, x, gradient, *overrides, micro_batches=2)
    assert_all_close(fused, [torch.cat(pair) for pair in zip(*theirs)])


@lax
@pytest.mark.parametrize(("kind", "groups"), [(nn.Conv2d, 1), (nn.Conv2d, 2), (nn.ConvTranspose2d, 2), (nn.Conv1d, 1)])
def test_a_convolution_is_blocked_along_each_products_own_sum(kind, groups):
    layer = kind(80, 48, 3, padding=1, groups=groups)
    x = torch.randn(3, 80, 5, 4) if kind is not nn.Conv1d else torch.randn(3, 80, 20)
    gradient = torch.randn_like(layer(x))

    def along(value, axis, pieces):
        groups = value.movedim(axis, -1).chunk(pieces, -1)
        return torch.cat([quantize(each, "mxfp4") for each in groups], -1).movedim(-1, axis)

    def over_positions(value):
        swapped = value.transpose(0, 1)
        return quantize(swapped.flatten(1), "mxfp4").view(swapped.shape).transpose(0, 1)

    def with_weight(weight, *tensors):
        changed = copy.deepcopy(layer)
        changed.weight.data = weight
        return eager_pass(changed, *tensors)

    weights = [along(layer.weight, 1, 1), along(layer.weight, 0, groups)][:: -1 if layer.transposed else 1]
    expected = [
        with_weight(weights[0], along(x, 1, groups), gradient)[0],
        with_weight(weights[1], x, along(gradient, 1, groups))[1],
        eager_pass(layer, over_positions(x), over_positions(gradient))[2],
        eager_pass(layer, x, gradient)[3],
    ]
    assert_all_close(compiled_pass(layer, x, gradient, *products("mxfp4")), expected)


@lax
@pytest.mark.parametrize("role", ["activations", "weights", "gradients"])
def test_each_kind_of_operand_has_its_own_format(role):
    linear = nn.Linear(8, 8, bias=False)
    exact = {"activations": torch.randn(6, 8), "weights": linear.weight.detach(), "gradients": torch.randn(6, 8)}
    x, w, g = {**exact, role: quantize(exact[role], "e5m2")}.values()
    ours = compiled_pass(linear, exact["activations"], exact["gradients"], f"precision.products.{role}=e5m2")
    assert_all_close(ours, [x @ w.T, g @ w, g.T @ x])


@lax
def test_bfloat16_equals_torchs_own_beyond_float16s_range():
    def forward(self, x):
        return self.linear(x).relu_() * torch.tensor(3.3e9, dtype=x.dtype)  # In place, so it is traced a second time.

    layer = Forward(forward, linear=nn.Linear(1, 7, bias=False))
    x, gradient = (torch.randn(1, 1) * 1e8).bfloat16(), (torch.randn(1, 7) * 1e-20).bfloat16()
    output, _, weight_gradient = compiled_pass(layer, x.float(), gradient.float(), "precision=bf16")
    expected = eager_pass(layer.bfloat16(), x, gradient)
    assert torch.equal(output, expected[0].float()) and output.max() > 1e15
    assert torch.equal(weight_gradient, expected[2].float())


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward_format = backward
        return quantize(x, forward)

    @staticmethod
    def backward(ctx, gradient):
        return quantize(gradient, ctx.backward_format), None, None


@lax
@pytest.mark.parametrize(("outer", "inner"), [("e5m4", "e8m2"), ("e5m4", "float32"), ("float32", "e4m3")])
def test_a_layer_has_its_own_format_in_both_passes_and_its_weights(outer, inner):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(inplace=True)) for _ in range(3)))
    x, gradient = torch.randn(16, 8), torch.randn(16, 8)
    formats, value = [outer, inner, outer], x
    weights = [quantize(each[0].weight, name).requires_grad_() for each, name in zip(layers, formats)]
    for before, name, weight in zip([outer, *formats], formats, weights):
        product = Rounded.apply(Rounded.apply(value, name, before), name, name) @ Rounded.apply(weight, name, name).T
        value = Rounded.apply(product, name, name).relu()
    expected = [value, *torch.autograd.grad(value, weights, gradient)]
    overrides = [f"precision.compute={outer}", f"precision.weights={outer}", f"precision.layers={{layer.1:{inner}}}"]
    output, _, *gradients = compiled_pass(layers, x, gradient, *overrides)
    assert_all_close([output, *gradients], expected)


def test_neighbouring_wide_layers_pass_values_on_whole_and_need_no_emulation():
    layers = nn.Sequential(Forward(lambda _, x: x * 1e9), Forward(lambda _, x: x / 1e9), nn.Linear(4, 4))
    x, gradient = torch.randn(5, 4), torch.randn(5, 4)
    expected = eager_pass(layers, x, gradient)
    for held, is_right in (("layer.0:float32", False), ("layer.0:float32,layer.1:float32", True)):
        ours = compiled_pass(layers, x, gradient, "precision=fp16", f"+precision.layers={{{held}}}")
        assert [torch.allclose(a.float(), b, atol=0.02) for a, b in zip(ours[:2], expected)] == [is_right] * 2


def test_the_nearest_module_and_then_the_most_specific_pattern_decides():
    layers = "{layers.*:bfloat16,layers.1.mlp:float32,/1.10:e4m3,*.query:mxfp4}"
    settings = config_of("precision=fp8", f"precision.layers={layers}", "+precision.layers.head.norm=float32").precision
    expected = {
        "embedding": ("float16", "float32", "float8_e4m3fnuz"),
        "layers.0.mlp.0": ("bfloat16", "bfloat16", None),
        "layers.1.mlp": ("float32", "float32", None),
        "layers.1.mlp.0": ("float32", "float32", None),
        "1.10": ("e4m3", "e4m3", None),
        "attention.query": ("float16", "float32", "mxfp4"),
        "head.norm": ("float32", "float32", None),
    }
    for name, names in expected.items():
        found = layer_formats(settings, name)
        assert tuple(each and each.name for each in (found.compute, found.weights, found.products.weights)) == names


@pytest.mark.parametrize(("pattern", "hint"), [("haed", "are head"), ("classifier", "are head.classifier")])
def test_a_pattern_that_matches_nothing_is_refused_with_the_nearest_names(pattern, hint, tmp_path, capsys):
    assert Run(tmp_path / "run", *SHORT, "precision=fp16", f"+precision.layers={{{pattern}:float32}}").code == 2
    assert hint in capsys.readouterr().err


@lax
@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn"])
@pytest.mark.parametrize("mask", ["infinite", "filled", "added"])
def test_a_mask_hides_the_future_in_any_format(name, mask):
    def attend(_, scores):
        future = torch.ones(4, 4, device=scores.device).triu(1)
        if mask == "added":
            return (scores + future.to(scores.dtype) * -10_000.0).softmax(-1)
        return scores.masked_fill(future.bool(), -torch.inf if mask == "infinite" else -10_000.0).softmax(-1)

    scores = torch.ones(4, 4).triu(1) * 12 - 6
    output = compiled_pass(Forward(attend), scores, torch.ones(4, 4), f"precision.compute={name}")[0]
    assert not output.triu(1).any() and output[0, 0] == 1


@lax
def test_a_delayed_scale_follows_the_last_steps():
    settings = config_of("precision=fp8_ocp", "precision.compute=float32", "precision.products.history=2").precision
    model = Forward(lambda self, x: (y := F.linear(x, self.weight), poptorch.identity_loss(y.sum(), "none")))
    model.weight, made = nn.Parameter(torch.ones(1, 1)), options()
    precision.set_options(made, settings, training=True)
    executor = poptorch.trainingModel(model, made, poptorch.optim.SGD(model.parameters(), lr=0))
    outputs = [executor(torch.tensor([[each]]))[0].item() for each in (1.0, 8.0, 2.0, 2.0, 8.0)]
    assert outputs == pytest.approx([1, 1, 2, 2, 2])


@lax
@pytest.mark.parametrize(
    "overrides",
    [
        ["precision=fp8", "precision.products.history=3", "precision.stochastic_rounding=true"],
        [
            "precision=bf16_sr",
            "precision.accumulators=auto",
            "precision.momentum=e7m4",
            "precision.layers={*mlp:nvfp4}",
        ],
    ],
)
def test_a_run_resumes_exactly_and_keeps_its_state_in_its_formats(overrides, tmp_path, capsys):
    whole = Run(tmp_path / "whole", *SHORT, *overrides, "max_steps=6")
    assert "Emulation only" in "".join(capsys.readouterr())
    Run(tmp_path / "broken", *SHORT, *overrides, "max_steps=3")
    resumed = resume(tmp_path / "broken", "max_steps=6")
    assert (whole.code, resumed.code) == (0, 0)
    assert all(torch.equal(value, resumed.weights[name]) for name, value in whole.weights.items())
    state = load_file(whole.folder / "checkpoints" / "step_00000006" / "state.safetensors")
    if "precision=fp8" in overrides:
        assert {len(value) for key, value in state.items() if key.startswith("scales/")} == {3}
    else:
        assert all(torch.equal(each, each.bfloat16().float()) for each in whole.weights.values())
        means = [value for key, value in state.items() if "Accl1" in key]
        assert means and all(torch.equal(each, quantize(each, "e7m4")) and each.any() for each in means)
    assert main(["evaluate", str(whole.folder)]) == 0
    assert "(as recorded)" in capsys.readouterr().out


def test_strict_mode_refuses_what_poptorch_lacks():
    with pytest.raises(InputError, match=r"precision\.compute=bfloat16 is emulation only, and strict mode"):
        precision.apply(nn.Linear(1, 1), config_of("precision=bf16").precision, True, False, False)


@lax
def test_the_planner_counts_real_sizes(capsys):
    def memory(*overrides):
        main(["plan", "model=vit", "ipu.gradient_accumulation=2", *overrides, "--json"])
        return {key[:-6]: size for key, size in json.loads(capsys.readouterr().out)["ipus"][0].items()}

    roles = ("compute", "weights", "accumulators", "momentum")
    half, narrow = (memory(*(f"precision.{role}={name}" for role in roles)) for name in ("float16", "float6_e3m2fn"))
    for kind in ("weights", "accumulators"):
        assert narrow[kind] == pytest.approx(half[kind] * 6 / 16, abs=1)
    assert narrow["optimizer_state"] == pytest.approx(half["optimizer_state"] * (32 + 6) / (32 + 16), abs=1)
    assert narrow["activations"] == pytest.approx(half["activations"] * 6 / 16, rel=0.1)
    wide, blocked = memory("precision=bf16"), memory("precision=mxfp4")
    assert blocked["weights"] == wide["weights"] == 2 * half["weights"]
    assert wide["temporaries"] * 4.25 / 16 < blocked["temporaries"] < wide["temporaries"] * 0.8


class Rotary(nn.Module):
    def forward(self, x):
        angles = torch.arange(128.0)[:, None] @ torch.full((1, 2), 0.37)
        return x * angles.cos()


@lax
def test_a_product_of_positions_and_constants_is_not_rounded():
    x = torch.ones(128, 2)
    torch.testing.assert_close(compiled_pass(Rotary(), x, x, *products("mxfp4"))[0], Rotary()(x))


@lax
def test_new_tensor_keeps_bfloat16s_range():
    layer, x = Forward(lambda _, x: x * x.new_tensor([2.0**20, 2.0**-40])), torch.ones(1, 2)
    assert compiled_pass(layer, x, x, "precision=bf16")[0].tolist() == [[2.0**20, 2.0**-40]]
