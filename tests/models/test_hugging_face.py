"""`model=hf` from training to export: tuning a part, tied weights, remote code, and what is refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from corpus import VAL, transformers, write_tokenizer
from helpers import Run, assert_close, resume
from PIL import Image
from tiny_transformers import CAUSAL, IMAGES, MASKED, TEXTS, checkpoint, fine_tune, keys_for

import ipu_core
from ipu_core.cli import main

REMOTE = """
import torch
from transformers import PretrainedConfig, PreTrainedModel


class BagConfig(PretrainedConfig):
    model_type = "bag"


class Bag(PreTrainedModel):
    config_class = BagConfig

    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(300, 8)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
        self.scores = torch.nn.Linear(8, config.num_labels)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        states = (self.words(input_ids) * attention_mask[..., None]).sum(1)
        for block in self.blocks:
            states = block(states).tanh()
        if getattr(self.config, "branches", False) and states.sum() > 0:
            states = -states
        return {"logits": self.scores(states)}
"""


def exported(run, head, *flags, **loading):
    assert main(["export", str(run.folder), "--format", "hf", *flags]) == 0
    auto = getattr(transformers, f"AutoModelFor{head}")
    model, report = auto.from_pretrained(run.folder / "hf", output_loading_info=True, **loading)
    assert not any(report.values()) and "ipu_core" not in (run.folder / "hf/config.json").read_text()
    return model.requires_grad_(False)


def encoded(run, text):
    return transformers.AutoTokenizer.from_pretrained(run.folder / "hf")(text, return_tensors="pt")


def changed(run, model):
    weights = {name.replace(".base_layer", ""): each for name, each in run.weights.items()}
    return {name for name, each in model.state_dict().items() if not torch.equal(each, weights[name])}


def test_lora_trains_adapters_and_the_head_resumes_exactly_and_is_merged(tmp_path):
    pytest.importorskip("peft")
    model, _ = checkpoint(tmp_path, "bert", TEXTS)
    lora = ["model.lora.rank=2", "model.lora.alpha=40", "model.lora.dropout=0.1", "optimizer.lr=0.1"]
    run, halted = fine_tune(tmp_path, TEXTS, *lora), fine_tune(tmp_path, TEXTS, *lora, "max_steps=1", name="halted")
    assert {name.rpartition(".")[0] for name in changed(run, model)} == {"bert.pooler.dense", "classifier"}
    shutil.rmtree(tmp_path / "model")
    assert resume(halted.folder, "max_steps=3").code == 0
    assert_close(halted.weights, run.weights, 0)

    merged, layer = exported(run, TEXTS), "bert.encoder.layer.0.attention.self.value"
    update = 40 / 2 * run.weights[f"{layer}.lora_B.default.weight"] @ run.weights[f"{layer}.lora_A.default.weight"]
    assert update.abs().max() > 1e-3
    assert_close(merged.get_submodule(layer).weight, model.get_submodule(layer).weight + update)
    (ours,) = ipu_core.load(run.folder).predict(text=VAL[1]["text"])
    theirs = merged(**encoded(run, VAL[1]["text"])).logits.softmax(1)[0].tolist()
    assert ours["probabilities"] == pytest.approx(dict(zip(merged.config.id2label.values(), theirs)), abs=1e-5)


def test_a_tied_head_in_uneven_pieces_stays_one_weight(tmp_path):
    checkpoint(tmp_path, "bert", MASKED)
    whole = fine_tune(tmp_path, MASKED, name="whole")
    run = fine_tune(tmp_path, MASKED, "ipu.embedding_serialization=7", "ipu.recomputation=layers", "max_steps=2")
    assert resume(run.folder, "max_steps=3").code == 0
    assert "the head back on IPU 0" in (run.folder / "train.log").read_text()
    assert_close(run.weights, whole.weights, 1e-6)
    model = exported(run, MASKED)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert_close(dict(model.state_dict()), run.weights, 0)


@pytest.mark.skipif(transformers.__version__ < "5", reason="version 4 ties them whatever they hold")
def test_a_checkpoint_whose_tied_weights_differ_reopens_with_both(tmp_path, capsys):
    model, _ = checkpoint(tmp_path, "llama", CAUSAL, tie_word_embeddings=False)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained(tmp_path / "model")
    assert fine_tune(tmp_path, CAUSAL, "model.config.tie_word_embeddings=true").code == 2
    assert "whose weights differ" in capsys.readouterr().err
    run = fine_tune(tmp_path, CAUSAL, "max_steps=1")
    assert not torch.equal(run.weights["lm_head.weight"], run.weights["model.embed_tokens.weight"])
    assert_close(dict(exported(run, CAUSAL).state_dict()), run.weights, 0)


def test_a_frozen_shallower_regression_is_exported_in_the_targets_units(tmp_path):
    model, _ = checkpoint(tmp_path, "distilbert", TEXTS)
    run = fine_tune(tmp_path, TEXTS, "task=regression", "data.target=size", "model.freeze=true", "model.layers=1")
    tuned = exported(run, TEXTS)
    assert len(tuned.distilbert.transformer.layer) == 1
    for name, each in tuned.distilbert.state_dict().items():
        assert torch.equal(each, model.distilbert.state_dict()[name])
    (ours,) = ipu_core.load(run.folder).predict(text=VAL[1]["text"])
    assert ours["value"] == pytest.approx(tuned(encoded(run, VAL[1]["text"])["input_ids"]).logits.item(), abs=1e-4)


@pytest.mark.parametrize("keys", [["data.eval_resize=24"], ["data.channels=1", "precision=fp16_sr"]])
def test_an_image_models_export_prepares_pictures_as_the_run_did(keys, tmp_path, capsys):
    checkpoint(tmp_path, "vit", IMAGES)
    (tmp_path / "model/preprocessor_config.json").write_text('{"image_mean": [0.2, 0.3, 0.4], "image_std": 0.25}')
    run = fine_tune(tmp_path, IMAGES, "data.image_size=16", "max_steps=1", *keys)
    is_grey = "data.channels=1" in keys
    assert run.summary["preprocessing"]["mean"] == pytest.approx(0.3 if is_grey else [0.2, 0.3, 0.4])
    picture = Image.fromarray(np.random.RandomState(0).randint(256, size=(48, 72, 3), dtype=np.uint8))
    picture = picture.convert("L" if is_grey else "RGB")
    picture.save(tmp_path / "picture.png")
    model, processor = exported(run, IMAGES), transformers.BitImageProcessor.from_pretrained(run.folder / "hf")
    layout = {"images": np.asarray(picture)[None], "input_data_format": "channels_first"} if is_grey else {}
    theirs = model(**processor(**(layout or {"images": picture}), return_tensors="pt")).logits.softmax(1)[0]
    (ours,) = ipu_core.load(run.folder).predict(tmp_path / "picture.png")
    assert ours["probabilities"] == pytest.approx(dict(zip(model.config.id2label.values(), theirs.tolist())), abs=1e-4)
    for output, message in (("hf", "not empty"), ("", "own files"), ("model", "own files"), ("train.log", "writable")):
        flags = ["--overwrite"] * (output != "hf")
        assert main(["export", str(run.folder), "--format=hf", "-o", str(run.folder / output), *flags]) == 2
        assert message in capsys.readouterr().err


def test_remote_code_runs_only_when_trusted_and_is_kept_with_the_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, classes = tmp_path / "model", {"AutoConfig": "bag.BagConfig", f"AutoModelFor{TEXTS}": "bag.Bag"}
    write_tokenizer(folder)
    (folder / "bag.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REMOTE}")
    (folder / "config.json").write_text(json.dumps({"model_type": "bag", "auto_map": classes, "branches": False}))
    assert fine_tune(tmp_path, TEXTS).code == 2 and "model.trust_remote_code=true" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    transformers.AutoModelForSequenceClassification.from_config(config, trust_remote_code=True).save_pretrained(folder)

    assert fine_tune(tmp_path, TEXTS, "model.trust_remote_code=true", "model.config.branches=true").code == 2
    line = (folder / "bag.py").read_text().splitlines().index("            states = -states")
    assert f"bag.py:{line}" in capsys.readouterr().err
    run = fine_tune(tmp_path, TEXTS, "model.trust_remote_code=true")
    shutil.rmtree(folder)
    assert main(["export", str(run.folder), "--format=hf"]) == 2 and "--trust-code" in capsys.readouterr().err
    assert_close(dict(exported(run, TEXTS, "--trust-code", trust_remote_code=True).state_dict()), run.weights, 0)


@pytest.mark.parametrize(
    ("model_type", "head", "override", "message"),
    [
        ("bert", TEXTS, "model.pretrained=no/such/model", "is neither a folder nor a model"),
        ("roberta", TEXTS, "data.sequence_length=40", "more than the 39 tokens"),
        ("bert", TEXTS, "model.config.hiden_act=relu", "Did you mean model.config.hidden_act?"),
        ("bert", TEXTS, "model.config.hidden_size=64", "but model.config needs"),
        ("bert", TEXTS, "model.layers=3", "can remove layers, but not add any"),
        ("bert", TEXTS, "ipu.embedding_serialization=2", "scores a vocabulary"),
        ("bert", MASKED, "task=language_model", "sees the tokens"),
        ("xlnet", CAUSAL, "seed=0", "sees the tokens"),
        ("bert", TEXTS, "data.tokenizer=bpe", "the model has only vocab_size=300"),
        ("gpt2", CAUSAL, "model.freeze=true", "leaves nothing to train"),
        ("gpt2", CAUSAL, "ipu.gradient_accumulation=4", "gradient_accumulation=5 or more"),
        ("resnet", IMAGES, "model.layers=1", "model.config.depths"),
    ],
)
def test_refusals(model_type, head, override, message, tmp_path, capsys):
    checkpoint(tmp_path, model_type, head)
    run = Run(tmp_path / "run", *keys_for(tmp_path, head), override)
    assert run.code == 2 and message in capsys.readouterr().err and not (run.folder / "config.yaml").exists()
