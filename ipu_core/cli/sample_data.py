"""The data of new projects, as files by their paths. It is the same each time, and has as many of each class."""

from __future__ import annotations

import csv
import gzip
import io
import math
import random
from pathlib import Path
from typing import Any, Iterable, Sequence

# By its path, since importing `ipu_core.data` would import torch.
_EMBEDDED = Path(__file__).parents[1] / "data" / "embedded"
_CLOTHES = {"trouser": 1, "dress": 3, "coat": 4, "sneaker": 7, "bag": 8}  # Fashion-MNIST's labels.


def clothes() -> dict[str, bytes]:
    import numpy as np
    from PIL import Image

    with np.load(_EMBEDDED / "fashion_mini.npz") as arrays:
        images, labels = arrays["train_images"], arrays["train_labels"]
    files = {"data/LICENSE": _credits()[1]}
    for name, label in _CLOTHES.items():
        for number, pixels in enumerate(images[labels == label][:100]):
            png = io.BytesIO()
            Image.fromarray(pixels.squeeze()).save(png, "PNG")
            files[f"data/clothes/{name}/{number:02d}.png"] = png.getvalue()
    return files


def machines() -> dict[str, bytes]:
    """A machine fails when it runs far from its best temperature, on either side. No linear model can learn that."""
    draw = random.Random(0).random
    rows: dict[str, list[Any]] = {"ok": [], "failed": []}
    while min(map(len, rows.values())) < 750:
        kind, best = (("pump", 55), ("fan", 60), ("press", 65))[int(3 * draw())]
        temperature, load, age = 30 + 60 * draw(), draw(), 1 + int(12 * draw())
        strain = abs(temperature - best) / 30 + 0.3 * load + 0.01 * age + 0.15 * draw()
        state = "failed" if strain > 0.8 else "ok"
        rows[state].append((kind, f"{temperature:.1f}", f"{load:.2f}", age, state))
    mixed = [row for pair in zip(*rows.values()) for row in pair]
    return {"data/machines.csv": _csv(("kind", "temperature", "load", "age", "state"), mixed)}


def passages() -> dict[str, bytes]:
    text = gzip.decompress((_EMBEDDED / "text_mini.txt.gz").read_bytes()).decode()
    novels = zip(("Pride and Prejudice", "Persuasion"), text.split("\nPersuasion\n"))
    rows = []
    for title, novel in novels:
        paragraphs = [words for words in map(str.split, novel.splitlines()) if len(words) >= 30]
        rows += [(" ".join(words[:60]), title) for words in paragraphs[:600]]
    credit = _credits()[0] + b"passages.csv has the first 60 words of some of those paragraphs.\n"
    return {"data/passages.csv": _csv(("text", "novel"), rows), "data/LICENSE": credit}


def spirals() -> dict[str, bytes]:
    draw, rows = random.Random(0).random, []
    for number in range(1500):
        arm, radius = number % 3, 0.2 + 1.8 * draw()
        angle = 2 * math.pi * arm / 3 + 3 * radius + draw()
        rows.append((f"{radius * math.cos(angle):.3f}", f"{radius * math.sin(angle):.3f}", arm))
    return {"data/spirals.csv": _csv(("x", "y", "arm"), rows)}


def _credits() -> tuple[bytes, bytes]:
    """For the novels, and for the images."""
    novels, _, images = (_EMBEDDED / "LICENSE").read_bytes().partition(b"\n\n")
    return (
        novels.replace(b"text_mini.txt.gz holds", b"The source is") + b"\n",
        images.replace(b"fashion_mini.npz", b"clothes/"),
    )


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue().encode()
