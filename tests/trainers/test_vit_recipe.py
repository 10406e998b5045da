"""The parts of the ViT recipe, against plain PyTorch and the published settings."""

import math

import numpy as np
import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, config_of
from omegaconf import OmegaConf
from torch.nn import functional as F

from ipu_core import optimizers
from ipu_core.assembly.components import build_data
from ipu_core.config import load_config
from ipu_core.config.steps import Steps
from ipu_core.data import synthetic
from ipu_core.data.order import training_rows
from ipu_core.models import ViT
from ipu_core.portable import poptorch
from ipu_core.tasks.mixup import mixup_coefficient
from ipu_core.trainers import PopTorchTrainer


def trainer_of(*overrides):
    config = config_of(*TINY_DATA, *overrides)
    data = build_data(config)
    return PopTorchTrainer(config, data, Steps(config, len(data.train)))


@pytest.mark.parametrize("trainer", ["poptorch", "lightning"])
def test_the_recipe_equals_a_plain_pytorch_script(trainer, tmp_path):
    layout = "ipu=pipeline2 ipu.micro_batch=4 ipu.gradient_accumulation=3 ipu.replicas=2 ipu.device_iterations=2"
    recipe = "mixup_alpha=0.5 ipu.reduction=sum ipu.recomputation=half_layers model.head=tanh model.init=pretraining"
    update = "optimizer=vit_adam optimizer.max_grad_norm=9 optimizer.eps=0.01 optimizer.weight_decay=0.1"
    rest = "schedule=linear schedule.warmup_steps=2 schedule.total_steps=6 data.mean=[0.4,0.5,0.6]"
    run = Run(tmp_path, *TINY_DATA, *TINY_VIT, *f"{layout} {recipe} {update} {rest} trainer={trainer}".split())

    split = synthetic(300, 37, 3, 20, 10, 0.5, 0.25).train
    images = (torch.tensor(split.images) / 255 - torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)) / 0.25
    labels = torch.tensor(split.labels)
    torch.manual_seed(0)
    model = ViT(3, 20, 10, layers=2, width=16, mlp_width=16, head="tanh", init="pretraining")
    groups = [{"params": [p], "weight_decay": 0.1 if p.dim() > 1 else 0} for p in model.parameters()]
    optimizer = torch.optim.Adam(groups, eps=0.01)
    losses, accuracies, norms = [], [], []
    for step, rows in enumerate(training_rows(300, 0, 0)[:144].reshape(6, 6, 4)):
        for group in optimizer.param_groups:
            group["lr"] = 0.001 * [0, 1, 0.5][step // 2]
        share, rows, before = mixup_coefficient(0.5, 0, step + 1), rows.flatten(), rows[:, [3, 0, 1, 2]].flatten()
        targets = share * F.one_hot(labels[rows], 10) + (1 - share) * F.one_hot(labels[before], 10)
        logits = model(share * images[rows] + (1 - share) * images[before])
        loss = F.cross_entropy(logits, targets)
        optimizer.zero_grad()
        (6 * loss).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 9))
        optimizer.step()
        losses.append(loss.item())
        accuracies.append(targets.gather(1, logits.argmax(1, keepdim=True)).mean().item())

    assert max(norms) > 9
    assert run.column("train_loss") == pytest.approx(losses, abs=1e-5)
    assert run.column("train_accuracy") == pytest.approx(accuracies, abs=1e-6)
    assert_close(run.weights, dict(model.state_dict()))
    assert all(0 < line["data_wait_share"] < 1 for line in run.metrics)
    assert sum(run.column("step_seconds")) == pytest.approx(run.summary["train_seconds"])
    assert run.summary["preprocessing"]["mean"] == [0.4, 0.5, 0.6]


def test_mixup_draws_from_a_beta_distribution():
    shares = np.array([mixup_coefficient(0.5, 3, step) for step in range(1, 501)])
    # Beta(1/2, 1/2) is the arcsine law. The bound is Kolmogorov's at one in a thousand.
    uniform = np.sort(np.arcsin(np.sqrt(shares))) * 2 / math.pi
    assert np.abs(uniform - np.linspace(0, 1, 500)).max() < 1.95 / math.sqrt(500)
    assert mixup_coefficient(0.5, 4, 1) != shares[0]


def test_the_presets_carry_the_published_settings():
    for name, batch, rate, warmup, total, scale in (
        ("pretrain", 4096, 0.001, 10000, 93600, 128),
        ("finetune", 8704, 0.03, 500, 2000, 1),
    ):
        config = config_of(f"experiment=vit_{name}", "data=synthetic")
        steps = Steps(config, 1281167 if name == "pretrain" else 50000)
        assert (config.ipu.global_batch, config.ipu.ipus, config.optimizer.arguments["lr"]) == (batch, 16, rate)
        assert (config.schedule.warmup_steps, steps.in_all_epochs, steps.total) == (warmup, total, total)
        assert (config.precision.accumulators, config.precision.loss_scale) == ("float16", scale)
    assert config_of("experiment=vit_pretrain", "data=synthetic", "ipu=single").precision.accumulators == "float32"


def test_the_pretraining_preset_scales_down_and_reports(tmp_path, capsys):
    small = "model.layers=2 model.width=12 model.mlp_width=8 ipu.replicas=1 ipu.gradient_accumulation=7 max_steps=2"
    run = Run(tmp_path, "experiment=vit_pretrain", *TINY_DATA, *small.split(), "logger.progress=calls")
    assert (run.code, run.column("lr")) == (0, pytest.approx([0, 1e-7]))
    shown = capsys.readouterr().out
    assert shown.count("waiting for data") == 2
    assert "Global batch 56, device iterations 1" in shown


def test_the_pretraining_initialisation():
    model = ViT(3, 64, 50, layers=1, width=96, mlp_width=384, patch_size=4, head="tanh", init="pretraining")
    deviations = {
        "layers.0.mlp.0.weight": math.sqrt(2 / (96 + 384)),
        "head.hidden.0.weight": math.sqrt(2 / (96 + 96)),
        "embedding.projection.weight": math.sqrt(2 / (96 * 4 * 4)),
        "embedding.positions": 0.02,
    }
    weights = model.state_dict()
    assert {name: weights[name].std().item() for name in deviations} == pytest.approx(deviations, rel=0.05)
    assert set(weights["head.classifier.bias"].tolist()) == {-10}
    assert not weights["layers.0.attention.query.bias"].any()


def test_attention_dropout_acts_only_in_training():
    model, images = ViT(1, 8, 3, attention_dropout=0.5), torch.rand(2, 1, 8, 8)
    assert not torch.equal(model(images), model(images))
    assert torch.equal(model.eval()(images), model(images))


def test_lamb_spares_vectors_the_decay_and_the_trust_ratio():
    matrix, vector = torch.nn.Parameter(torch.tensor([[3.0, 4.0]])), torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = optimizers.lamb([matrix, vector], decay_1d=False, lr=0.1, weight_decay=1.0)
    matrix.grad, vector.grad = torch.ones(1, 2), torch.ones(2)
    optimizer.step()
    assert_close(vector.data, torch.tensor([2.9, 3.9]))
    assert_close(matrix.data, torch.tensor([[3.0, 4.0]]) - 0.1 * 5 / math.sqrt(41) * torch.tensor([4.0, 5.0]))


def test_sgd_clips_to_the_same_norm_whatever_the_loss_scale():
    for scale in (1, 64):
        settings = f"optimizer=plain_sgd optimizer.lr=1 optimizer.max_grad_norm=0.01 precision.loss_scale={scale}"
        trainer = trainer_of(*settings.split())
        before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
        training = poptorch.trainingModel(trainer.task, trainer.training_options, trainer.optimizer)
        training(*next(trainer.training_batches(0, 0)))
        moved = torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before
        assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_the_hardware_settings_reach_poptorch(monkeypatch):
    small = "model.width=12 model.mlp_width=8 ipu.gradient_accumulation=7 schedule=cosine ipu.executable_cache=cache"
    trainer = trainer_of("experiment=vit_pretrain", *small.split(), "precision=fp32", "ipu.layers_per_ipu=[3,3,3,3]")
    options = trainer.training_options
    assert options.available_memory_proportion == dict.fromkeys(range(4), 0.3)
    assert options._Popart.options["cachePath"] == trainer.inference_options._Popart.options["cachePath"] == "cache"
    assert options.TensorLocations.location_optimizer == {"onChip": 0, "useReplicatedTensorSharding": 1}

    events = []
    monkeypatch.setattr(poptorch, "recomputationCheckpoint", lambda tensor: events.append("kept") or tensor)
    for number, layer in enumerate(trainer.model.layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: events.append(number))
    trainer.model(torch.rand(1, 3, 20, 20))
    assert events == [each for n in range(12) for each in (["kept"] * (n in (1, 4, 7, 10)) + [n, "kept"])]


def test_a_config_without_the_recipes_keys_means_the_defaults(tmp_path):
    Run(tmp_path, *TINY_DATA, *TINY_VIT, "max_steps=1")
    saved = OmegaConf.to_container(OmegaConf.load(tmp_path / "config.yaml"))
    kept = {"model": 7, "ipu": 7, "optimizer": 5}
    older = {**saved, "ipu": {key: value for key, value in saved["ipu"].items() if key != "stage_processes"}}
    older = {name: dict(list(value.items())[: kept[name]]) if name in kept else value for name, value in older.items()}
    del older["task"], older["mixup_alpha"]
    assert load_config(older) == load_config(saved)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ipu=pipeline2 ipu.memory_proportion=[0.3]", "needs one for each stage"),
        ("ipu.memory_proportion=0", "above 0 and at most 1"),
        ("ipu.recomputation=half_layers", "Use ipu.recomputation=layers"),
        ("optimizer=lamb +optimizer.max_grad_norm=1", "not a key of the chosen optimizer"),
        ("model=vit_b16_pretrain model.pretrained=x", "would be overwritten"),
        ("mixup_alpha=1 task._target_=my.task", "Use mixup_alpha=0"),
    ],
)
def test_refusals(overrides, message, tmp_path, capsys):
    assert Run(tmp_path, *TINY_DATA, *overrides.split()).code == 2
    assert message in capsys.readouterr().err
