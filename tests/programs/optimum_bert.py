"""Fine-tunes and evaluates a tiny BERT as optimum-graphcore's own examples do. It knows nothing of ipu-core."""

import json
import sys
from pathlib import Path

import torch
from optimum.graphcore import IPUConfig, IPUTrainer, IPUTrainingArguments, pipeline
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, set_seed


def sentences(count):
    """Each label has its own half of the vocabulary."""
    labels = torch.randint(2, (count,))
    ids = torch.randint(1, 16, (count, 8)) + 16 * labels[:, None]
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": label} for row, label in zip(ids, labels)
    ]


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


set_seed(0)
sizes = dict(vocab_size=32, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
model = BertForSequenceClassification(BertConfig(**sizes, max_position_embeddings=8))
ipu_config = IPUConfig(
    layers_per_ipu=[1, 1], ipus_per_replica=2, gradient_accumulation_steps=4, inference_device_iterations=2
)
arguments = IPUTrainingArguments(
    output_dir="output",
    fp32=sys.argv[1] == "float32",
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    learning_rate=2e-3,
    num_train_epochs=3,
    evaluation_strategy="epoch",
    save_strategy="epoch",
    logging_steps=4,
    dataloader_mode="async_rebatched",
    report_to="none",
    disable_tqdm=True,
)
held_out = sentences(64)
trainer = IPUTrainer(
    model, ipu_config, arguments, train_dataset=sentences(256), eval_dataset=held_out, compute_metrics=accuracy
)
trainer.train()
result = trainer.evaluate()
trainer.save_model("final")

# What was saved, in Transformers' own class on the host.
saved = BertForSequenceClassification.from_pretrained("final").float().eval()
host_loss = saved(**torch.utils.data.default_collate(held_out)).loss.item()
# A pipeline compiles again when its batch size changes.
Path("words.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{each}" for each in range(4, 32))]))
tokenizer, texts = BertTokenizer("words.txt"), ["w5 w6 w7 w8 w9 w10", "w20 w21 w22 w23 w24 w25"] * 2
classify = pipeline("text-classification", "final", ipu_config="final", tokenizer=tokenizer, max_length=8)
scores = [each["score"] for size in (2, 4) for each in classify(texts[:size], batch_size=size)]
host_scores = saved(**tokenizer(texts[:2] + texts, return_tensors="pt")).logits.softmax(-1).amax(-1).tolist()
losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
print(json.dumps({**result, "losses": losses, "host_loss": host_loss, "scores": scores, "host_scores": host_scores}))
