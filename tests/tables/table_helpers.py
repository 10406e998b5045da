"""A small table with every kind of column, and its encoding worked out by hand."""

import csv

import numpy as np
import torch
from inference.inference_helpers import trained
from safetensors.torch import load_file

CITIES = ["Oslo", "Rome, Italy", "Zürich"]
KINDS = ["=1+1", "high", "low"]
INPUTS = ["time", "size", "city"]


def rows_of(count=150, seed=0):
    """`time` varies only in digits that float32 lacks, and a tenth of `size` is missing."""
    random, rows = np.random.RandomState(seed), []
    for number in range(count):
        time, size, city = random.normal(), round(random.normal(50, 20), 2), random.randint(3)
        score = time + (size - 50) / 20 + city - 1 + random.normal(0, 0.3)
        row = {"time": 1.7e9 + round(time, 3), "size": "" if number % 10 == 3 else size, "city": CITIES[city]}
        row.update(kind=KINDS[np.digitize(score, [-0.7, 0.7])], price=round(1000 + 100 * score, 1))
        row["tags"] = ";".join(["early"] * (time < 0) + ["large"] * (size > 50) + ["north"] * (city == 0))
        rows.append({**row, "split": ("train", "train", "train", "train", "val", "train", "test")[number % 7]})
    return rows


def write(path, rows, columns=None):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def train_on(folder, path, target, *overrides):
    ignored = ",".join({"kind", "price", "tags"} - {target})
    data = ["data=table", f"data.root={path}", f"data.target={target}", f"data.ignore=[{ignored}]"]
    return trained(folder, *data, "model=mlp", "ipu.micro_batch=8", "epochs=3", *overrides)


def by_hand(rows, training):
    """The model's inputs, with the statistics of the `training` rows."""
    columns = []
    for name in ("time", "size"):
        known = [row[name] for row in training if row[name] != ""]
        columns.append([0 if row[name] == "" else (row[name] - np.mean(known)) / np.std(known) for row in rows])
    columns.append([row["size"] == "" for row in rows])
    columns += [[row["city"] == city for row in rows] for city in CITIES]
    return np.array(columns, np.float32).T


def outputs_by_hand(weights_file, rows):
    weights = {name: value.float() for name, value in load_file(weights_file).items()}

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    values = linear("stem", torch.tensor(by_hand(rows, of_split("train"))))
    for layer in ("layers.0", "layers.1"):
        values = values + linear(f"{layer}.output", linear(f"{layer}.hidden", values).relu())
    return linear("head", values)


def of_split(split):
    return [row for row in rows_of() if row["split"] == split]
