"""An epoch of text classification in `transformers.Trainer`.

`python -m benchmarks.stock_trainer MODEL FOLDER WARMUP_STEPS RESULT_FILE`

It has the recipe in `banking77.py`, pads each batch to its longest text, and shares no code with the package.
"""

from __future__ import annotations

import csv
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[tuple[float, float]] = []

    def on_step_end(self, *arguments: Any, **options: Any) -> None:
        self.times.append((time.perf_counter(), time.process_time()))


def read(folder: str, split: str) -> list[dict[str, str]]:
    with Path(folder, f"{split}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def main(name: str, folder: str, warmup: str, result_file: str) -> None:
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(name), [read(folder, x) for x in ("train", "test")]
    classes = sorted({row["category"] for row in rows[0]})

    def sample(row: dict[str, str]) -> dict[str, Any]:
        return {**tokenizer(row["text"], truncation=True, max_length=64), "label": classes.index(row["category"])}

    train, test = (list(map(sample, each)) for each in rows)
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(classes))
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=32,
            learning_rate=4e-4,
            warmup_steps=int(warmup),
            dataloader_drop_last=True,  # As in our run.
            weight_decay=0.01,
            seed=0,
            use_cpu=True,
            save_strategy="epoch",  # Our run saves a checkpoint too.
            report_to=[],
        )
        stopwatch = Stopwatch()
        trainer = transformers.Trainer(
            model, arguments, train_dataset=train, processing_class=tokenizer, callbacks=[stopwatch]
        )
        loss = trainer.train().training_loss
        trainer.args.dataloader_drop_last = False
        scored = trainer.predict(test)
    accuracy = float((scored.predictions.argmax(1) == scored.label_ids).mean())
    Path(result_file).write_text(json.dumps({"times": stopwatch.times, "train_loss": loss, "val_accuracy": accuracy}))


if __name__ == "__main__":
    main(*sys.argv[1:])
