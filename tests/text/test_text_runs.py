"""Runs on text, packed and on two stages, against plain `transformers`."""

import json
import logging
import math
import shutil

import numpy as np
import pytest
import torch
from corpus import LENGTH, TRAIN, VAL, checkpoint, table_keys, transformers
from helpers import Run, assert_close, resume, signal_at

import ipu_core
from ipu_core.assembly.network import settle_pretrained
from ipu_core.cli import main
from ipu_core.config import load_config
from ipu_core.config.compose import composing, overridden_keys, resolved_values
from ipu_core.inference.generate import Sampling, _next_logits
from ipu_core.tasks import MaskedLanguageModel
from ipu_core.tasks.token_classification import entities
from ipu_core.training.loop import Loop

LAYOUT = ["ipu.stages=2", "ipu.micro_batch=4", "ipu.gradient_accumulation=6", "device=cpu"]
RECIPE = ["epochs=1", "optimizer=sgd", "schedule=constant"]


def fine_tune(folder, *overrides):
    model = ["model=hf", f"model.pretrained={folder / 'model'}"]
    return Run(folder / "run", *model, *table_keys(folder), *LAYOUT, *RECIPE, *overrides)


def assert_plain_training_agrees(run, model, batch_of):
    """Returns the trained model's outputs for the validation set."""
    assert run.code == 0 and "are packed into" in (run.folder / "train.log").read_text()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for rows, found in zip(np.random.RandomState([0, 0]).permutation(48).reshape(2, 24), run.column("train_loss")):
        optimizer.zero_grad()
        loss = model(**batch_of([TRAIN[row] for row in rows])).loss
        loss.backward()
        optimizer.step()
        assert found == pytest.approx(loss.item(), abs=1e-5)
    assert_close(run.weights, {name: model.state_dict()[name] for name in run.weights})
    with torch.no_grad():
        outputs = model.eval()(**batch_of(VAL))
    assert run.summary["val_loss"] == pytest.approx(outputs.loss.item(), abs=1e-5)
    assert run.summary["val_samples"] == len(VAL)
    return outputs


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_classifying_pairs_and_using_the_run_without_its_sources(tmp_path, capsys):
    model, tokenizer = checkpoint(tmp_path / "model", "bert", "SequenceClassification", num_labels=3)
    run = fine_tune(tmp_path, "data.target=label", "data.text_pair=size")

    def batch_of(rows):
        texts = ([str(row[name]) for row in rows] for name in ("text", "size"))
        inputs = tokenizer(*texts, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(["abc".index(row["label"]) for row in rows])}

    expected = assert_plain_training_agrees(run, model, batch_of).logits.softmax(1)
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "train.jsonl").unlink()
    answers = json.loads(printed(capsys, "predict", run.folder, tmp_path / "val.jsonl", "--json"))
    assert [each["row"] for each in answers] == list(range(13))
    assert_close(torch.tensor([[each["probabilities"][x] for x in "abc"] for each in answers]), expected)
    (typed,) = ipu_core.load(run.folder).predict(text=VAL[2]["text"], text_pair=str(VAL[2]["size"]))
    assert typed["probabilities"] == pytest.approx(answers[2]["probabilities"], abs=1e-5)
    scores = ipu_core.load(run.folder).evaluate(f"data.root={tmp_path / 'val.jsonl'}")
    assert scores["val_loss"] == pytest.approx(run.summary["val_loss"]) and scores["val_samples"] == 13
    for arguments in (
        ["predict", "--text", " ", "--text-pair", "a"],
        ["predict", "--text=a"],
        ["generate", "--prompt=a"],
    ):
        assert main([*arguments, str(run.folder)]) == 2

    onnxruntime = pytest.importorskip("onnxruntime")
    printed(capsys, "export", run.folder, "--output", tmp_path / "model.onnx")
    inputs = {name: value.numpy() for name, value in batch_of(VAL).items() if name != "labels"}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(torch.tensor(session.run(None, inputs)[0]), expected)
    own = type(tokenizer.backend_tokenizer).from_str(session.get_modelmeta().custom_metadata_map["tokenizer"])
    assert [own.encode(row["text"], str(row["size"])).ids for row in VAL] == inputs["input_ids"].tolist()
    assert len(own.encode("a").ids) == LENGTH


def test_a_language_model_and_what_it_generates(tmp_path, capsys):
    model, tokenizer = checkpoint(tmp_path / "model", "gpt2", "CausalLM")
    run = fine_tune(tmp_path, "task=language_model", "trainer=lightning")

    def batch_of(rows):
        texts = [row["text"] + tokenizer.eos_token for row in rows]
        inputs = tokenizer(texts, truncation=True, max_length=LENGTH + 1, padding=True, return_tensors="pt")
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    loss = assert_plain_training_agrees(run, model, batch_of).loss.item()
    assert run.summary["val_perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    greedy = model.generate(torch.tensor([tokenizer("Ada saw")["input_ids"]]), max_new_tokens=12, do_sample=False)
    saved = ipu_core.load(run.folder)
    assert saved.generate("Ada saw", max_tokens=12, temperature=0) == tokenizer.decode(
        greedy[0], skip_special_tokens=True
    )
    first, again, other = (
        printed(capsys, "generate", run.folder, "--prompt", "Ada", "--max-tokens", 60, "--seed", seed)
        for seed in (1, 1, 2)
    )
    assert first.startswith("Ada") and first == again != other
    assert main(["generate", str(run.folder), "--prompt="]) == main(["predict", str(run.folder), "--text=a"]) == 2


def test_generating_uses_the_cache_under_the_librarys_own_name(monkeypatch):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 0}
    model, warned = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(), []
    # The library gives each warning once in a process, so its output would depend on the tests before this one.
    monkeypatch.setattr(logging.Logger, "warning_once", lambda logger, text, *_: warned.append(text))
    _, cache = _next_logits(model, [1, 2], None)
    assert cache is not None
    assert_close(_next_logits(model, [1, 2, 3], cache)[0], _next_logits(model, [1, 2, 3], None)[0])
    assert not [text for text in warned if "`cache`" in text]


@pytest.mark.parametrize("seed", range(10))
def test_sampling_is_the_librarys(seed):
    random = np.random.RandomState(seed)
    logits, (top_k, top_p, heat) = torch.randn(1, 30) * 2, (random.randint(1, 40), *random.uniform(0.1, 1, 2).tolist())
    warped = logits
    for warper in (transformers.TemperatureLogitsWarper(heat), transformers.TopKLogitsWarper(top_k)):
        warped = warper(None, warped)
    expected = transformers.TopPLogitsWarper(top_p)(None, warped).softmax(1)[0]
    assert_close(Sampling(1, heat, top_k, top_p).probabilities(logits[0]).float(), expected)


def test_tagging_words(tmp_path, capsys):
    model, tokenizer = checkpoint(tmp_path / "model", "roberta", "TokenClassification", num_labels=5)
    run = fine_tune(tmp_path, "task=token_classification", "data.text=words", "data.target=tags")
    tags = ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]

    def batch_of(rows):
        texts = [row["text"] for row in rows]
        inputs = tokenizer(texts, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for number, row in enumerate(rows):
            words = inputs.word_ids(number)
            for word in set(words) - {None}:
                first = words.index(word)
                is_space = tokenizer.decode(inputs["input_ids"][number, first]) == " "
                if words[first + is_space] == word:
                    labels[number, first + is_space] = tags.index(row["tags"][word])
        return {"input_ids": inputs["input_ids"], "attention_mask": inputs["attention_mask"], "labels": labels}

    guesses, labels = assert_plain_training_agrees(run, model, batch_of).logits.argmax(2), batch_of(VAL)["labels"]
    guessed, wanted = ([[tags[x] for x in a[b >= 0]] for a, b in zip(each, labels)] for each in (guesses, labels))
    found, true = ({(row, *x) for row, text in enumerate(each) for x in entities(text)} for each in (guessed, wanted))
    assert run.summary["val_f1"] == pytest.approx(2 * len(found & true) / (len(found) + len(true))) != 0
    (answer,) = json.loads(printed(capsys, "predict", run.folder, "--text", VAL[1]["text"], "--json"))
    assert answer == {"row": 0, "words": VAL[1]["words"], "tags": guessed[1]}


def test_a_masked_model_sees_the_same_masks_in_any_layout(tmp_path, monkeypatch):
    model, tokenizer = checkpoint(tmp_path / "model", "bert", "MaskedLM")
    drawn, seen = MaskedLanguageModel.drawn, {}

    def noting(task, inputs, targets, steps):
        masked, labels = drawn(task, inputs, targets, steps)
        for row, ids in enumerate(inputs["input_ids"]):
            seen[steps and steps[0], tokenizer.decode(ids, skip_special_tokens=True)] = (
                masked["input_ids"][row],
                labels[row],
            )
        return masked, labels

    monkeypatch.setattr(MaskedLanguageModel, "drawn", noting)
    run, steps = fine_tune(tmp_path, "task=masked_language_model", "task.mask_share=0.3"), iter([1, 2, None])

    def batch_of(rows):
        inputs = tokenizer([x["text"] for x in rows], truncation=True, max_length=LENGTH, padding="max_length")
        step, texts = next(steps), tokenizer.batch_decode(inputs["input_ids"], skip_special_tokens=True)
        ids, labels = map(torch.stack, zip(*(seen[step, text] for text in texts)))
        mask, original = torch.tensor(inputs["attention_mask"]), torch.tensor(inputs["input_ids"])
        assert (labels >= 0).sum(1).tolist() == [max(1, round(0.3 * (x - 2))) for x in mask.sum(1).tolist()]
        assert torch.equal(torch.where(labels >= 0, labels, ids), original) and labels[labels >= 0].min() > 4
        assert 0.55 < (ids[labels >= 0] == tokenizer.mask_token_id).float().mean() < 0.97
        return {"input_ids": ids, "attention_mask": mask, "labels": labels}

    assert_plain_training_agrees(run, model, batch_of)
    shutil.move(run.folder, tmp_path / "packed")
    layout = ["ipu.stages=1", "ipu.micro_batch=12", "ipu.gradient_accumulation=1", "ipu.replicas=2"]
    other = fine_tune(tmp_path, "task=masked_language_model", "task.mask_share=0.3", "data.packing=false", *layout)
    assert_close(other.weights, Run.at(tmp_path / "packed").weights)


def test_a_packed_run_in_float16_with_dropout_resumes_exactly(tmp_path):
    model = ["model=bert", "model.layers=1", "model.config.hidden_size=16", "model.config.hidden_dropout_prob=0.1"]
    settings = [*model, *table_keys(tmp_path), *LAYOUT, "epochs=2", "task=regression", "data.target=size"]
    whole = Run(tmp_path / "whole", *settings, "precision=fp16_sr")
    with signal_at(Loop, "data_arrived", 3):
        assert Run(tmp_path / "broken", *settings, "precision=fp16_sr").summary["steps"] == 3
    assert_close(resume(tmp_path / "broken").weights, whole.weights, 0)
    assert whole.summary["saturated_steps"] == 0 and whole.summary["val_rmse"] > 0


def test_only_a_default_rate_is_lowered_for_fine_tuning(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')

    def rate(*overrides):
        with composing(["model=hf", f"model.pretrained={tmp_path}", "data=text", *overrides]) as composed:
            values = resolved_values(composed)
        return settle_pretrained(load_config(values), values, overridden_keys(overrides))[0]["optimizer"]["lr"]

    assert [rate(), rate("optimizer.lr=0.003"), rate("model.freeze=true"), rate("optimizer=sgd")] == [
        1e-4,
        3e-3,
        3e-3,
        0.03,
    ]


class Sums(torch.utils.data.Dataset):
    def __init__(self, split):
        self.ids = torch.tensor(np.random.RandomState(len(split)).randint(11, size=(9, 6)))

    def __len__(self):
        return 9

    def __getitem__(self, row):
        return {"input_ids": self.ids[row], "attention_mask": (torch.arange(6) <= row).long()}


def bigram():
    return torch.nn.Embedding(11, 11)


def test_a_users_model_on_a_users_tokens(tmp_path):
    own = ["~model", f"+model._target_={__name__}.bigram", "~data", f"+data._target_={__name__}.Sums"]
    run = Run(tmp_path, *own, "task=language_model", "ipu.micro_batch=4", "epochs=1")
    ids, counted = Sums("val").ids, torch.arange(1, 6) <= torch.arange(9)[:, None]
    expected = torch.nn.functional.cross_entropy(run.weights["weight"][ids[:, :-1][counted]], ids[:, 1:][counted])
    assert run.summary["val_loss"] == pytest.approx(expected.item(), abs=1e-6)


def test_a_small_gpt2_classifier_is_exported_and_reopened_as_it_was_trained(tmp_path, capsys):
    small = ["model=gpt2", "model.layers=1", "model.config.n_embd=16", "data.target=label", "ipu.micro_batch=24"]
    run = Run(tmp_path / "run", *small, *table_keys(tmp_path), "epochs=1")
    (tmp_path / "new.txt").write_text("text\tlabel\nAda saw\tb\n")
    (answer,) = ipu_core.load(run.folder).predict(tmp_path / "new.txt")
    printed(capsys, "export", run.folder, "--format=hf", "--output", tmp_path / "hf")
    (theirs,) = transformers.pipeline("text-classification", str(tmp_path / "hf"), device="cpu")("Ada saw")
    assert theirs["score"] == pytest.approx(answer["probabilities"][theirs["label"]], abs=1e-6)

    (tmp_path / "moved").mkdir()
    for name in ("train.jsonl", "val.jsonl"):
        shutil.move(tmp_path / name, tmp_path / "moved" / name)
    assert main(["evaluate", str(run.folder), f"data.root={tmp_path / 'moved/train.jsonl'}"]) == 2
    assert "val.jsonl does not exist" in capsys.readouterr().err
