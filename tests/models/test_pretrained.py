"""`model.pretrained`, against the `transformers` library."""

import json
import os
import shutil

import pytest
import torch
from helpers import TINY_DATA, TINY_VIT, Run, assert_close, config_of
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file

from ipu_core.assembly.components import build_data
from ipu_core.assembly.network import build_network, settle_pretrained
from ipu_core.config import load_config
from ipu_core.config.steps import Steps
from ipu_core.data import synthetic
from ipu_core.image_sizes import sides
from ipu_core.models.checkpoint import open_checkpoint
from ipu_core.models.pretrained import load_pretrained
from ipu_core.trainers import PopTorchTrainer

GOOGLE = "google/vit-base-patch16-224"
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
TINY = [*TINY_DATA, *TINY_VIT, "model.patch_size=5", "max_steps=2"]


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def theirs(transformers, tmp_path):
    """A small classifier, saved in `tmp_path / "vit"`."""
    sizes = dict(num_hidden_layers=2, hidden_size=16, num_attention_heads=4, intermediate_size=16, patch_size=5)
    labels = dict(enumerate("9876543210"))
    config = transformers.ViTConfig(**sizes, image_size=20, layer_norm_eps=0.01, id2label=labels)
    model = transformers.ViTForImageClassification(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    model.save_pretrained(tmp_path / "vit")
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model


def ours(folder, *overrides):
    config = config_of(*TINY, f"model.pretrained={folder}", *overrides)
    return build_network(config.model, config.seed, build_data(config)).model.eval()


@pytest.mark.network
@torch.no_grad()
def test_googles_checkpoint_gives_the_logits_of_transformers(transformers):
    sizes = "data.image_size=224 data.classes=1000 data.train_samples=1 data.val_samples=1"
    config = config_of("model=vit_b16", f"model.pretrained={GOOGLE}", "data=synthetic", *sizes.split())
    images = torch.nn.functional.interpolate(torch.rand(1, 3, 14, 14) * 2 - 1, 224, mode="bilinear")
    logits = build_network(config.model, config.seed, synthetic(1, 1, 3, 224, 1000, 0.5, 0.5)).model.eval()(images)
    assert_close(logits, transformers.ViTForImageClassification.from_pretrained(GOOGLE)(images).logits, 1e-4)


@pytest.mark.parametrize(("channels", "size"), [(3, 20), (3, 35), (1, 10), (3, [15, 35]), (3, [40, 10])])
def test_a_checkpoint_is_fitted_to_the_datas_images_and_class_order(channels, size, theirs, tmp_path):
    images = torch.randn(2, channels, *sides(size))
    model = ours(tmp_path / "vit", f"data.channels={channels}", f"data.image_size={size}")
    assert_close(model(images), theirs(images.expand(-1, 3, -1, -1), interpolate_pos_encoding=True).logits.flip(1))


def test_an_oblong_checkpoint_keeps_or_resizes_its_own_grid(theirs, transformers, tmp_path):
    theirs.config.image_size = [10, 40]  # As many patches as a square of 20.
    oblong = transformers.ViTForImageClassification(theirs.config).eval()
    oblong.load_state_dict(theirs.state_dict())
    oblong.save_pretrained(tmp_path / "oblong")
    images = torch.randn(2, 3, 10, 40)
    assert_close(ours(tmp_path / "oblong", "data.image_size=[10,40]")(images), oblong(images).logits.flip(1))
    grid = oblong.vit.embeddings.position_embeddings[0, 1:].T.reshape(1, -1, 2, 8)
    expected = torch.nn.functional.interpolate(grid, (4, 4), mode="bicubic").reshape(-1, 16).T
    assert_close(ours(tmp_path / "oblong").embedding.positions[0, 1:], expected)


def test_a_checkpoint_without_a_classifier(theirs, transformers, tmp_path):
    bare = transformers.ViTModel(theirs.config).eval()
    bare.save_pretrained(tmp_path / "bare")
    model, images = ours(tmp_path / "bare"), torch.randn(2, 3, 20, 20)
    assert_close(model.head.norm(model.layers(model.embedding(images))), bare(images).last_hidden_state)
    assert not model(images).any()


def test_a_frozen_run_trains_a_new_head_and_reopens_without_the_checkpoint(theirs, tmp_path):
    settings = [f"model.pretrained={tmp_path}/vit", "model.freeze=true", "data.classes=4", "ipu=pipeline2"]
    run = Run(tmp_path / "run", *TINY, *settings)
    start = ours(tmp_path / "vit", "data.classes=4").state_dict()
    changed = {name for name, value in run.weights.items() if not torch.equal(value, start[name])}
    assert changed == {"head.classifier.weight", "head.classifier.bias"}
    assert run.column("train_loss")[0] == pytest.approx(torch.tensor(4.0).log().item())

    shutil.rmtree(tmp_path / "vit")
    config = load_config(OmegaConf.to_container(OmegaConf.load(run.folder / "config.yaml")))
    assert (config.model.arguments["norm_eps"], config.data.arguments["std"]) == (0.01, STD)
    data = build_data(config)
    scores = PopTorchTrainer(config, data, Steps(config, len(data.train)), run.weights).evaluate()
    for name in ("val_loss", "val_accuracy", "val_samples"):
        assert scores[name] == run.summary[name]


@pytest.mark.parametrize(
    ("override", "mean", "std"),
    [("data.std=0.25", MEAN, 0.25), ("model.normalization=data", 0.5, 0.25)],
)
def test_the_checkpoints_normalization_gives_way_to_the_users(override, mean, std, theirs, tmp_path):
    run = Run(tmp_path / "run", *TINY, f"model.pretrained={tmp_path}/vit", "optimizer.lr=0", override)
    assert (run.summary["preprocessing"]["mean"], run.summary["preprocessing"]["std"]) == (mean, std)
    val = synthetic(300, 37, 3, 20, 10, 0.5, 0.25).val
    images = (torch.tensor(val.images) / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    loss = torch.nn.functional.cross_entropy(theirs(images).logits.flip(1), torch.tensor(val.labels))
    assert run.summary["val_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_nulls_become_the_checkpoints_sizes(theirs, tmp_path):
    overrides = [*TINY_VIT, f"model.pretrained={tmp_path}/vit"]
    config = config_of(*overrides)
    resolved = {"model": config.model.arguments, "data": {"_target_": config.data.target, **config.data.arguments}}
    settled, _ = settle_pretrained(config, resolved)
    assert (settled["model"]["patch_size"], settled["data"]["image_size"], settled["data"]["mean"]) == (5, 20, MEAN)


def test_a_head_is_not_kept_when_a_shared_class_has_moved(theirs, tmp_path):
    checkpoint, model = open_checkpoint(str(tmp_path / "vit")), ours(tmp_path / "vit")
    assert load_pretrained(model, checkpoint, list("abcdefghi9")) == ["a new head for 10 classes"]
    assert "its own head" in load_pretrained(model, checkpoint, list("9abcdefghi"))[0]


def test_a_run_of_ours_is_a_checkpoint(tmp_path):
    common = [*TINY, "model.head=tanh", "data.image_size=[12,21]"]
    first = Run(tmp_path / "first", *common, "data.mean=0.3")
    second = Run(tmp_path / "second", *common, f"model.pretrained={first.folder}", "optimizer.lr=0")
    assert second.summary["val_loss"] == first.summary["val_loss"]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_faults_are_refused_by_name(theirs, tmp_path, capsys):
    folder = tmp_path / "vit"
    weights, settings = folder / "model.safetensors", folder / "config.json"
    tensors = {name: value.clone() for name, value in load_file(weights).items()}

    def refused(message, *overrides):
        assert Run(tmp_path / "run", *TINY, f"model.pretrained={folder}", *overrides).code == 2
        assert message in capsys.readouterr().err

    refused("It needs model.layers=2 model.heads=4.", "model.layers=3", "model.heads=2")
    refused("It needs model.norm_eps=0.01", "model.norm_eps=1e-6")
    refused("3 channels, but the data's have 2", "data.channels=2", "model.normalization=data")
    refused("neither a folder nor", f"model.pretrained={tmp_path}/absent")
    refused("neither a config.json nor", f"model.pretrained={tmp_path}")
    save_file({name: value for name, value in tensors.items() if "cls_token" not in name}, weights)
    refused("lacks tensor embedding.class_token")
    save_file({**tensors, "distillation_token": torch.ones(1)}, weights)
    refused("unknown tensor distillation_token")
    weights.write_bytes(weights.read_bytes()[:-9])
    refused(f"cannot read {weights}")
    weights.unlink()
    refused("has no model.safetensors")
    torch.save({"x": MakesAFolder(str(tmp_path / "ran"))}, folder / "pytorch_model.bin")
    refused("cannot read")
    assert not (tmp_path / "ran").exists()
    torch.save(tensors, folder / "pytorch_model.bin")
    if torch.__version__ < "2.6":
        refused("before torch 2.6")
    else:
        assert_close(ours(folder).embedding.class_token.data, theirs.vit.embeddings.cls_token.data, 0)
    settings.write_text(json.dumps({"model_type": "bert"}))
    refused("model_type=bert")
    settings.write_text("[")
    refused(f"cannot read {settings}")


def test_being_offline_without_the_checkpoint_is_said(tmp_path, monkeypatch, capsys):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    assert Run(tmp_path / "run", *TINY, f"model.pretrained={GOOGLE}").code == 2
    assert "config.json cannot be fetched from the Hugging Face Hub" in capsys.readouterr().err
