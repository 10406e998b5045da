"""What the tests of evaluate, predict and export share."""

import hashlib
from typing import NamedTuple

import numpy as np
from helpers import Run, strict_json
from PIL import Image

from ipu_core.cli import main

SMALL_VIT = ["model=vit", "model.layers=2", "model.width=16", "model.mlp_width=16", "model.heads=2"]
# In the run's order, which is not the sorted one. One would be a faulty formula to matplotlib.
CLASSES = ["red", "$\\green$", "blue"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return strict_json(self.out)


def run_command(capsys, *arguments):
    capsys.readouterr()
    code = main([str(each) for each in arguments])
    return Outcome(code, *capsys.readouterr())


def paint(root, classes, count, seed=0):
    """Oblong noise, tinted by its class so faintly that a short run gets some wrong."""
    generator = np.random.RandomState(seed)
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = generator.randint(120, size=(14, 19, 3)) + generator.randint(60, size=3)
            pixels[..., CLASSES.index(name) if name in CLASSES else 0] += 45
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


def trained(folder, *overrides):
    run = Run(folder, "device=cpu", *overrides)
    assert run.code == 0
    return run


def file_hashes(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}
