"""Bad settings are refused by name, before anything is loaded or written."""

import dataclasses
import math
import random

import pytest
from helpers import TINY_DATA, Run, config_of, python

from ipu_core.config import InputError, groups
from ipu_core.config.steps import Steps
from ipu_core.planner import split_layers


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ipu.replcas=2", "Unknown key ipu.replcas. Did you mean ipu.replicas?"),
        ("+ipu.replcas=2", "Unknown key ipu.replcas. Did you mean ipu.replicas?"),
        ("++ipu.replcas=2", "Did you mean ipu.replicas?"),
        ("+model.layer=2 model=vit", "Did you mean model.layers?"),
        ("--epochs 3", "--epochs is not a flag. A setting is written as key=value"),
        ("seed=1 --run ipu.replcas=2", "Did you mean ipu.replicas?"),
        ("modle=vit", "Did you mean model?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("+zzz.q=1", "Unknown key zzz"),
        ("model.layers=8", "resnet, vit, vit_b16, vit_b16_finetune or vit_b16_pretrain."),
        ("+optimizer.momentum=0.9", "It belongs to optimizer=plain_sgd, resnet_sgd, sgd or vit_sgd."),
        ("model=vti", "Did you mean model=vit?"),
        ("experiment=lightning_minimla", "Did you mean experiment=lightning_minimal?"),
        ("+model=vit", "without the +"),
        ("precision=32.32", "Use precision=fp32"),
        ("precision=16.16", "Use precision=fp16."),
        ("precision=float16", "Use precision=fp16."),
        ("precision=16.32", "Use precision=mixed."),
        ("precision.stochastic_rounding=true", "needs float16 arithmetic"),
        ("precision.partials=half", "needs float16 arithmetic"),
        ("precision.loss_scale=auto", "needs float16 arithmetic"),
        ("precision=fp16 precision.loss_scale=0", "number above 0 or auto"),
        ("precision=fp16 precision.accumulators=float16", "nothing to sum"),
        ("precision=fp16 precision.momentum=float16 optimizer=plain_sgd", "nothing to store"),
        ("precision=bfloat16", "Use precision=bf16."),
        ("precision.compute=mxfp8", "must be a scalar format"),
        ("precision.products.weights=fp8", "precision.products.weights=fp8 is not allowed"),
        ("precision.products.gradient=mxfp8", "Did you mean precision.products.gradients?"),
        ("+precision.layers={head:wide}", "a map such as"),
        ("+precision.layers={1.10:float16}", "as /1.2"),
        ("precision=bf16 trainer=tensorflow", "cannot honour precision.compute=bfloat16"),
        ("precision=fp16 +precision.layers={head:float32} trainer=tensorflow", "cannot honour precision.layers"),
        ("precision=fp8 device=ipu", "emulation only, and device=ipu refuses it"),
        ("precision=mxfp4 ipu.strict=true", "emulation only, and ipu.strict=true refuses it"),
        ("precision=bf16 precision.loss_scale=auto", "needs float16 arithmetic"),
        ("precision=bf16 precision.partials=half", "needs float16 arithmetic"),
        ("precision=fp8 precision.partials=half", "only for float16 operands"),
        ("precision=mxfp8 precision.products.scaling=exact", "needs a scalar format of 8 bits"),
        ("precision=mxfp8 precision.products.history=4", "needs a precision.products.scaling"),
        ("precision=mxfp4 precision.products.stochastic=gradients", "needs precision.stochastic_rounding"),
        ("model=[cnn,vit]", "model=[cnn,vit] is not an option"),
        ("ipu=null", "ipu=null is not an option"),
        ("+model.depth=3", "Did you mean model.layers?"),
        ("optimizer.lr=1e39", "a float32 number"),
        ("ipu=4", "The options are"),
        ("ipu.replicas=0", "ipu.replicas=0 is not allowed: it must be a whole number from 1 to 65,536"),
        ("ipu.micro_batch=2.5", "ipu.micro_batch=2.5 is not allowed"),
        ("epochs=true", "epochs=true is not allowed"),
        ("optimizer.lr=-1", "optimizer.lr=-1 is not allowed"),
        ("optimizer.lr=nan", "optimizer.lr=NaN is not allowed"),
        ("optimizer.betas=[0.9]", "a list of 2"),
        ("require.min_val_accuracy=80", "from 0 to 1"),
        ("device=gpu", "one of auto, ipu, cuda, cpu"),
        ("~ipu.replicas", "ipu.replicas is missing"),
        ("~model", "model is missing"),
        ("seed=${nowhere}", "seed: Interpolation key 'nowhere' not found"),
        ("seed=1,2", "--multirun"),
        ("vit", "Write key=value"),
        ("data=fashion_mnist data.root=/home/zoë", """'data.root="/home/zoë"'"""),
        ("model._target_=ipu_core.models.Vit", "not one of ours"),
        ("ipu=pipeline4 ipu.gradient_accumulation=4", "2 x 4 - 1 = 7 micro batches. Use ipu.gradient_accumulation=7"),
        ("ipu=pod16 ipu.replicas=32", "= 128 IPUs, but one process can have at most 64. Use ipu.replicas=16"),
        ("model=resnet model.layers=10", "Use 8 or 14"),
        ("model=vit model.heads=5", "Use model.width=65"),
        ("model=vit model.layers=1 ipu=pipeline4", "Use ipu.stages=3"),
        ("model=vit ipu=pipeline4 ipu.layers_per_ipu=[2,2]", "has 2 entries"),
        (
            "model=vit ipu=pipeline4 ipu.layers_per_ipu=[3,3,3,3]",
            "3 + 3 + 3 + 3 = 12 layers, but must place the model's 4",
        ),
        ("model=vit ipu=pipeline4 ipu.layers_per_ipu=[2,0,1,1]", "leaves an IPU empty"),
        ("schedule.warmup_steps=9 schedule.total_steps=5", "Use 5 or fewer"),
    ],
)
def test_refusals(overrides, message, tmp_path, capsys):
    assert Run(tmp_path / "run", *overrides.split()).code == 2
    errors = capsys.readouterr().err
    assert message in errors
    assert "Traceback" not in errors
    assert not list(tmp_path.iterdir())


def test_a_key_of_the_users_own_file_is_suggested(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mlp.yaml").write_text("_target_: mine.MLP\nhidden: 32\n")
    assert Run(tmp_path / "run", "model=mlp", "model.hiden=3", f"--config-dir={tmp_path}").code == 2
    assert "Did you mean model.hidden?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ipu.device_iterations=10", "= 320 samples, but the training set has 300. Use ipu.device_iterations=9"),
        ("schedule.warmup_steps=100", "9 steps x 6 epochs = 54"),
        ("data.image_size=8", "at least 17 pixels"),
        ("model=resnet data.image_size=4 ipu.micro_batch=1", "at least 5 pixels"),
        ("data=fashion_mnist data.root='~nobody-here/x'", "is not a folder"),
        ("device=ipu", "the SDK is not installed"),
        ("model._target_=nowhere.Net", "Cannot load model._target_=nowhere.Net"),
        ("model._target_=torch.nn.Linear", "cannot take its arguments"),
    ],
)
def test_refusals_that_need_the_data_or_the_machine(overrides, message, tmp_path, capsys):
    data = [] if overrides.startswith("data=") else TINY_DATA
    assert Run(tmp_path / "run", *data, *overrides.split()).code == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_all_problems_are_listed_together():
    with pytest.raises(InputError) as caught:
        config_of("seed=-1", "+ipu.replcas=2", "optimizer.eps=0")
    assert len(caught.value.problems) == 3


@pytest.mark.parametrize(
    ("arguments", "code"), [(["--help"], 0), (["--cfg", "job", "-p", "model"], 0), (["+ipu.replcas=2"], 2)]
)
def test_help_and_errors_do_not_import_torch(arguments, code, tmp_path):
    result = python("-X", "importtime", "-m", "ipu_core", "train", *arguments, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == code
    assert "hydra" in imported
    assert not imported & {"torch", "numpy", "pytorch_lightning", "tensorflow", "matplotlib"}


@pytest.mark.parametrize("group", sorted(path.name for path in groups.CONF.iterdir() if path.suffix == ""))
def test_every_shipped_option_is_valid(group):
    needs = {
        "table": ["model=mlp"],
        "text": ["model=gpt2"],
        "text_mini": ["model=gpt2"],
        "hf": ["model.pretrained=a/b"],
        "own": ["optimizer=own"],
        "bert_pretrain": ["model=bert_base"],
        "gpt2_pretrain": ["model=gpt2_small"],
    }
    configs = [config_of(f"{group}={option}", *needs.get(option, ())) for option in groups.options(group)]
    assert len(set(map(repr, configs))) == len(configs)


def test_a_group_on_the_command_line_replaces_the_presets():
    assert config_of("experiment=lightning_pipeline").ipu.combined_batch == 25600
    assert config_of("experiment=lightning_pipeline", "ipu=single").ipu == config_of().ipu
    assert (
        config_of("experiment=lightning_minimal", "optimizer=adam").optimizer == config_of("optimizer=adam").optimizer
    )


@pytest.mark.parametrize("seed", range(20))
def test_step_arithmetic_against_counting(seed):
    draw = random.Random(seed)
    b, g, r, d, epochs = (draw.randint(1, 4) for _ in range(5))
    samples, most = draw.randint(256, 600), draw.randint(1, 150)
    sizes = f"ipu.micro_batch={b} ipu.gradient_accumulation={g} ipu.replicas={r} ipu.device_iterations={d}"
    steps = Steps(config_of(*sizes.split(), f"epochs={epochs}", f"max_steps={most}"), samples)
    calls, done = [], 0
    for _ in range(epochs):
        left, count = samples, 0
        while left >= b * g * r * d and done < most:
            left, count, done = left - b * g * r * d, count + 1, done + d
        calls += [count] if count else []
    assert (steps.total, [steps.calls_in(epoch) for epoch in range(steps.epochs)]) == (done, calls)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", [0, 0.5, 1, (1 + math.sqrt(0.5)) / 2, 0.5]),
        ("linear", [0, 0.5, 1, 0.75, 0.5]),
        ("constant", [0, 0.5, 1, 1, 1]),
    ],
)
def test_schedules(name, expected):
    steps = Steps(config_of(f"schedule={name}", "schedule.warmup_steps=2", "epochs=1", "max_steps=5"), 6 * 32)
    assert [steps.rate_factor(done) for done in range(5)] == pytest.approx(expected)


def test_the_automatic_split_is_even_and_fills_the_middle():
    single = config_of().ipu
    for stages in range(1, 9):
        for layers in range(max(0, stages - 2), 30):
            split = split_layers(dataclasses.replace(single, stages=stages), layers)
            assert (len(split), sum(split)) == (stages, layers)
            assert max(split) - min(split) <= 1
            assert 0 not in split[1:-1]


def test_a_share_of_warm_up_is_that_many_steps():
    by_share, by_steps = (
        Steps(config_of("schedule=linear", "epochs=2", each), 3200)
        for each in ("schedule.warmup_share=0.28", "schedule.warmup_steps=56")
    )
    assert [by_share.rate_factor(step) for step in range(200)] == [by_steps.rate_factor(step) for step in range(200)]
    with pytest.raises(InputError, match="both set the warm-up"):
        config_of("schedule.warmup_share=0.1", "schedule.warmup_steps=5")
