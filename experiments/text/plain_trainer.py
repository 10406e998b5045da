"""BANKING77 with `transformers.Trainer`: python plain_trainer.py FOLDER_WITH_THE_CSV_FILES [SEED]"""

import csv
import sys
import tempfile
from pathlib import Path

import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"

folder, seed = Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
rows = {}
for split in ("train", "test"):
    with open(folder / f"{split}.csv", newline="", encoding="utf-8") as file:
        rows[split] = list(csv.DictReader(file))
classes = sorted({row["category"] for row in rows["train"]})
train, test = (
    [
        {**tokenizer(row["text"], truncation=True, max_length=64), "label": classes.index(row["category"])}
        for row in each
    ]
    for each in rows.values()
)

transformers.set_seed(seed)
model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(classes))
with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=2,
        per_device_train_batch_size=32,
        learning_rate=4e-4,
        warmup_steps=60,
        weight_decay=0.01,
        seed=seed,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=train, processing_class=tokenizer)
    trainer.train()
    result = trainer.predict(test)
print(f"accuracy {(result.predictions.argmax(1) == result.label_ids).mean():.4f}")
