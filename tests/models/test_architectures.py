"""Architectures of `transformers`, through the real command, against the library by itself."""

import copy

import numpy as np
import pytest
import torch
from corpus import LENGTH, TRAIN, transformers
from helpers import Run, assert_close, config_of
from tiny_transformers import CAUSAL, IMAGES, MASKED, PICTURES, RATE, TEXTS, checkpoint, fine_tune, keys_for, tiny_model

from ipu_core.assembly.components import build_data
from ipu_core.models.text import PACKABLE, can_pack, pools_first_token, text_logits

USUAL = {CAUSAL: "gpt2 llama", TEXTS: "bert roberta distilbert", IMAGES: "vit resnet dinov2"}
OTHERS = {
    CAUSAL: "biogpt bloom codegen cohere falcon gemma2 gemma3_text gpt_bigcode gpt_neo gptj granite mistral mixtral "
    "mpt olmo2 opt phi phi3 qwen3 stablelm starcoder2",
    TEXTS: "albert bart convbert deberta-v2 electra gpt_neox mobilebert modernbert mpnet qwen2 roformer t5 xlnet",
    IMAGES: "beit bit convnext poolformer regnet segformer swin",
}


def cases(table, *marks):
    return [pytest.param(name, head, marks=marks) for head, names in table.items() for name in names.split()]


def text_batch(tokenizer, rows, head):
    """Padded to its own longest text, and not to the run's length."""
    texts = [TRAIN[row]["text"] + (tokenizer.eos_token if head == CAUSAL else "") for row in rows]
    most = LENGTH + (head == CAUSAL)
    encoded = tokenizer(texts, truncation=True, max_length=most, padding=True, return_tensors="pt")
    ids, mask = encoded["input_ids"], encoded["attention_mask"]
    assert len(set(mask.sum(1).tolist())) > 3
    classes = torch.tensor(["abc".index(TRAIN[row]["label"]) for row in rows])
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill(mask == 0, -100) if head == CAUSAL else classes,
    }


def image_loss(model, rows, summary):
    """Batch norm sees one micro batch at a time."""
    mean, std = (summary["preprocessing"][name] for name in ("mean", "std"))
    batches = build_data(config_of(*PICTURES)).batches("train", rows, 2, None)
    pairs = [((torch.as_tensor(x) / 255 - mean) / std, torch.as_tensor(y)) for x, y in batches]
    return torch.stack([model(pixels, labels=labels).loss for pixels, labels in pairs]).mean()


@pytest.mark.parametrize(("model_type", "head"), cases(USUAL) + cases(OTHERS, pytest.mark.long))
def test_three_steps_on_two_stages_give_the_librarys_weights(model_type, head, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("it came with a later transformers")
    model, tokenizer = checkpoint(tmp_path, model_type, head)
    if model_type == "xlnet":
        tokenizer.padding_side = "left"  # As its own tokenizer has it.
    before = copy.deepcopy(model.state_dict())
    run = fine_tune(tmp_path, head)
    assert (run.code, run.summary["steps"], len(run.summary["layers_per_ipu"])) == (0, 3, 2)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=RATE)
    for rows in np.random.RandomState([0, 0]).permutation(48).reshape(3, 16):
        optimizer.zero_grad()
        if head == IMAGES:
            image_loss(model, rows, run.summary).backward()
        else:
            batch = text_batch(tokenizer, rows, head)
            batch["input_ids"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, model.config.pad_token_id)
            model(**batch).loss.backward()
        optimizer.step()
    assert max((before[name] - each).abs().max() for name, each in model.named_parameters()) > 1e-4
    assert_close(run.weights, dict(model.state_dict()), 1e-5)


@pytest.mark.parametrize("model_type", PACKABLE)
def test_packed_texts_have_the_logits_that_they_have_alone(model_type):
    if not can_pack(model_type):
        pytest.skip("not with this version of transformers")
    texts = [torch.randint(5, 300, (length,)) for length in (7, 1, 6)]
    padding = [torch.zeros(2, dtype=torch.long)]
    inputs = {
        "input_ids": torch.cat(texts + padding)[None],
        "segments": torch.cat([torch.full_like(each, 1 + i) for i, each in enumerate(texts)] + padding)[None],
        "position_ids": torch.cat([torch.arange(len(each)) for each in texts + padding])[None],
    }
    is_encoder = pools_first_token(model_type)
    with torch.no_grad():
        model = tiny_model(model_type, MASKED if is_encoder else CAUSAL, use_cache=False).eval()
        alone, some = torch.cat([model(each[None]).logits for each in texts], 1), torch.tensor([[13, 0, 7, 9]])
        assert_close(text_logits(model, inputs)[:, :14], alone)
        assert_close(text_logits(model, inputs, some), alone[:, some[0]])
        model = tiny_model(model_type, TEXTS, use_cache=False).eval()
        pooled = torch.tensor([[0, 7, 8] if is_encoder else [6, 7, 13]])
        assert_close(text_logits(model, inputs, pooled)[0], torch.cat([model(each[None]).logits for each in texts]))


def test_float32_masks_hide_scores_of_any_size(tmp_path):
    """Graphcore's -10,000 would let these through."""
    model, tokenizer = checkpoint(tmp_path, "gpt2", CAUSAL)
    model.transformer.h[0].attn.c_attn.weight.data[:, :64] *= 300
    model.save_pretrained(tmp_path / "model")
    run = fine_tune(tmp_path, CAUSAL, "max_steps=1", "data.packing=true")
    rows = np.random.RandomState([0, 0]).permutation(48)[:16]
    assert run.column("train_loss") == pytest.approx(
        [model(**text_batch(tokenizer, rows, CAUSAL)).loss.item()], abs=1e-4
    )


def own_bert(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize(
    ("model_type", "head", "precision", "is_own"),
    [("bert", TEXTS, "fp16_sr", False), ("bert", TEXTS, "fp16", True), ("gpt2", CAUSAL, "mixed", False)],
)
def test_float16_masks_hide_and_do_not_overflow(model_type, head, precision, is_own, tmp_path):
    model, tokenizer = checkpoint(tmp_path, model_type, head)
    for name, parameter in model.named_parameters():  # So that scores pass -16, and GPT-2's GELU a cube of 65,504.
        if name.endswith(("query.bias", "key.bias", "c_fc.bias")):
            parameter.data += 50 if "c_fc" in name else 4 if "query" in name else -4
    model.save_pretrained(tmp_path / "model")
    keys, folder = keys_for(tmp_path, head), tmp_path / "model"
    if is_own:
        keys[:2] = [f"model._target_={__name__}.own_bert", f"+model.folder={folder}", f"data.tokenizer={folder}"]
    run = Run(tmp_path / "run", *keys, "max_steps=1", f"precision={precision}", "precision.exceptions=true")
    assert (run.code, run.column("activations_saturated")) == (0, [0])
    rows = np.random.RandomState([0, 0]).permutation(48)[:16]
    assert run.column("train_loss") == pytest.approx([model(**text_batch(tokenizer, rows, head)).loss.item()], abs=5e-3)
